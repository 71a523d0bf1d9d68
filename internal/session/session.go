// Package session gives a Spanner client a new session when Spanner has lost its own.
//
// Google's client keeps one multiplexed session for a week, and takes "Session not found" for final. Every
// call would then fail until the process is restarted.
package session

import (
	"context"
	"sync"
	"time"

	"cloud.google.com/go/spanner/apiv1/spannerpb"
	"golang.org/x/sync/semaphore"
	"google.golang.org/api/option"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/spez/spez/internal/failure"
)

// createTimeout keeps a call that has no deadline, such as a streaming read, from holding up the others for ever.
const createTimeout = 10 * time.Second

// Renewing returns the options for one client. A call that meets a lost session fails as
// one that is worth repeating, and all later calls go to a new session.
func Renewing() []option.ClientOption {
	r := &renewer{renewing: semaphore.NewWeighted(1), lost: map[string]bool{}}
	return []option.ClientOption{
		option.WithGRPCDialOption(grpc.WithChainUnaryInterceptor(r.unary)),
		option.WithGRPCDialOption(grpc.WithChainStreamInterceptor(r.stream)),
	}
}

type renewer struct {
	// renewing lets one of the calls that fail together make the new session.
	renewing *semaphore.Weighted

	mu sync.Mutex
	// create is how the client asked for its session, with its role and labels.
	create *spannerpb.CreateSessionRequest
	// fresh is the session that stands for all those that are lost.
	lost  map[string]bool
	fresh string
}

// inSession is a request that names a session.
type inSession interface {
	proto.Message
	GetSession() string
}

// redirect returns a request as it is to be sent.
func (r *renewer) redirect(request any) any {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch req := request.(type) {
	case *spannerpb.CreateSessionRequest:
		r.create = req
	case inSession:
		if r.lost[req.GetSession()] {
			copied := proto.Clone(req).ProtoReflect()
			copied.Set(copied.Descriptor().Fields().ByName("session"), protoreflect.ValueOfString(r.fresh))
			return copied.Interface()
		}
	}
	return request
}

// renew returns the error for the client, after a request that was sent has failed.
func (r *renewer) renew(ctx context.Context, conn *grpc.ClientConn, sent any, cause error) error {
	req, ok := sent.(inSession)
	if !ok || !failure.IsSessionLost(cause) {
		return cause
	}
	if err := r.replace(ctx, conn, req.GetSession()); err != nil {
		return err
	}
	code := codes.Unavailable
	if inTransaction(req) { // which has gone with the session, and must begin again
		code = codes.Aborted
	}
	return status.Error(code, "Spanner has lost the session, and there is now another")
}

func (r *renewer) replace(ctx context.Context, conn *grpc.ClientConn, lost string) error {
	ctx, cancel := context.WithTimeout(ctx, createTimeout)
	defer cancel()
	if err := r.renewing.Acquire(ctx, 1); err != nil {
		return status.FromContextError(err).Err()
	}
	defer r.renewing.Release(1)
	r.mu.Lock()
	create, replaced := r.create, r.lost[lost]
	r.mu.Unlock()
	if replaced {
		return nil
	}
	session, err := spannerpb.NewSpannerClient(conn).CreateSession(ctx, create)
	if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lost[lost], r.fresh = true, session.GetName()
	return nil
}

func inTransaction(req inSession) bool {
	switch req := req.(type) {
	case *spannerpb.CommitRequest:
		return req.GetTransactionId() != nil
	case interface {
		GetTransaction() *spannerpb.TransactionSelector
	}:
		return req.GetTransaction().GetId() != nil
	}
	return false
}

func (r *renewer) unary(
	ctx context.Context, method string, req, reply any, conn *grpc.ClientConn,
	invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
) error {
	req = r.redirect(req)
	return r.renew(ctx, conn, req, invoke(ctx, method, req, reply, conn, opts...))
}

func (r *renewer) stream(
	ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string,
	open grpc.Streamer, opts ...grpc.CallOption,
) (grpc.ClientStream, error) {
	opened, err := open(ctx, desc, conn, method, opts...)
	if err != nil {
		return nil, err
	}
	return &stream{ClientStream: opened, renewer: r, ctx: ctx, conn: conn}, nil
}

// stream is a call with one request, which is all that Spanner has.
type stream struct {
	grpc.ClientStream
	renewer *renewer
	ctx     context.Context
	conn    *grpc.ClientConn
	sent    any
}

func (s *stream) SendMsg(req any) error {
	s.sent = s.renewer.redirect(req)
	return s.ClientStream.SendMsg(s.sent)
}

func (s *stream) RecvMsg(reply any) error {
	return s.renewer.renew(s.ctx, s.conn, s.sent, s.ClientStream.RecvMsg(reply))
}
