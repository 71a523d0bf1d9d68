// Package playback is a Spanner and a Pub/Sub for benchmarks. It plays prepared rows as fast as
// they are asked for, keeps one queue's table in memory, and counts what is published.
//
// All else goes to the local stack, one call at a time. So a transaction takes no locks, and commits
// overlap as they do in Spanner when they touch different rows. That is right only while no two write one row.
package playback

import (
	"context"
	"errors"
	"io"
	"math"
	"net"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/api/option"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/spez/spez/speztest"
)

// Config describes a [Server].
type Config struct {
	// Stack answers whatever the server has no answer to.
	Stack *speztest.Env
	// Delay is added to every call.
	Delay time.Duration
	// Backlog, if set, is played to whoever reads its table or stream.
	Backlog *Backlog
	// Queue, if set, is kept in memory.
	Queue *Queue
}

// Server is a running server. It ends with its test.
type Server struct {
	// Calls counts all calls, and Published the messages.
	Calls, Published atomic.Int64

	cfg     Config
	address string
	stack   *grpc.ClientConn
}

// Start starts a server on loopback.
func Start(t testing.TB, cfg Config) *Server {
	t.Helper()
	const variable = "SPANNER_EMULATOR_HOST="
	environ := cfg.Stack.Environ()
	host := environ[slices.IndexFunc(environ, func(v string) bool { return strings.HasPrefix(v, variable) })]
	stack, dialErr := grpc.NewClient(host[len(variable):], grpc.WithTransportCredentials(insecure.NewCredentials()))
	listener, listenErr := net.Listen("tcp", "127.0.0.1:0")
	if err := errors.Join(dialErr, listenErr); err != nil {
		t.Fatal(err)
	}
	s := &Server{cfg: cfg, address: listener.Addr().String(), stack: stack}
	server := grpc.NewServer(grpc.UnknownServiceHandler(s.serve), grpc.MaxRecvMsgSize(math.MaxInt32))
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { server.Stop(); _ = stack.Close() })
	return s
}

// Environ returns the variables that point a child process at s.
func (s *Server) Environ() []string {
	return append(s.cfg.Stack.Environ(), "SPANNER_EMULATOR_HOST="+s.address, "PUBSUB_EMULATOR_HOST="+s.address)
}

// ClientOptions points a client of this process at s.
func (s *Server) ClientOptions() []option.ClientOption {
	return append(s.cfg.Stack.ClientOptions(""), option.WithEndpoint("passthrough:///"+s.address))
}

// raw carries any message as it is on the wire, since unknown fields are kept.
type raw = emptypb.Empty

// transaction stands for every read-write transaction.
var transaction = &sppb.Transaction{Id: []byte("played")}

func (s *Server) serve(_ any, call grpc.ServerStream) error {
	s.Calls.Add(1)
	method, _ := grpc.MethodFromServerStream(call)
	name := path.Base(method)
	request := map[string]proto.Message{
		"BeginTransaction": new(sppb.BeginTransactionRequest), "Commit": new(sppb.CommitRequest),
		"StreamingRead": new(sppb.ReadRequest), "ExecuteStreamingSql": new(sppb.ExecuteSqlRequest),
	}[name]
	if request == nil {
		request = new(raw)
	}
	if err := call.RecvMsg(request); err != nil {
		return err
	}
	time.Sleep(s.cfg.Delay)
	switch req := request.(type) {
	case *sppb.BeginTransactionRequest:
		if req.GetOptions().GetReadWrite() != nil {
			return call.SendMsg(transaction)
		}
	case *sppb.CommitRequest:
		return s.commit(call, method, req)
	case *sppb.ExecuteSqlRequest:
		return forward(call.Context(), s.stack, method, req, s.replier(call, req.Transaction, 0))
	case *sppb.ReadRequest:
		reply := s.replier(call, req.Transaction, firstRow(req.KeySet))
		if q := s.cfg.Queue; q != nil && req.Table == q.table {
			return reply(q.read(req))
		}
		return forward(call.Context(), s.stack, method, req, reply)
	}
	switch name {
	case "Rollback":
		return call.SendMsg(new(raw))
	case "Publish":
		n := countMessages(request.ProtoReflect().GetUnknown())
		s.Published.Add(int64(n))
		return call.SendMsg(&pubsubpb.PublishResponse{MessageIds: slices.Repeat([]string{"1234567890123456"}, n)})
	}
	return forward(call.Context(), s.stack, method, request, func(m *raw) error { return call.SendMsg(m) })
}

// replier takes a read out of its read-write transaction, and returns what sends its replies.
func (s *Server) replier(
	call grpc.ServerStream, in *sppb.TransactionSelector, first int,
) func(*sppb.PartialResultSet) error {
	begins := in.GetBegin().GetReadWrite() != nil
	if begins || slices.Equal(in.GetId(), transaction.Id) {
		in.Selector = nil
	}
	return func(reply *sppb.PartialResultSet) error {
		if begins && reply.Metadata != nil {
			reply.Metadata.Transaction = transaction
		}
		if s.cfg.Backlog != nil {
			return s.cfg.Backlog.play(call, reply, first)
		}
		return call.SendMsg(reply)
	}
}

func (s *Server) commit(call grpc.ServerStream, method string, req *sppb.CommitRequest) error {
	if q := s.cfg.Queue; q != nil {
		var reply sppb.CommitResponse
		if req.Mutations, reply.CommitTimestamp = q.apply(req.Mutations); len(req.Mutations) == 0 {
			return call.SendMsg(&reply)
		}
	}
	req.Transaction = &sppb.CommitRequest_SingleUseTransaction{SingleUseTransaction: &sppb.TransactionOptions{
		Mode: &sppb.TransactionOptions_ReadWrite_{ReadWrite: new(sppb.TransactionOptions_ReadWrite)},
	}}
	return forward(call.Context(), s.stack, method, req, func(m *raw) error { return call.SendMsg(m) })
}

// forward makes a call that has one request, and passes on each reply.
func forward[R any](ctx context.Context, to *grpc.ClientConn, method string, req any, each func(*R) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	call, err := to.NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, method)
	if err == nil {
		err = errors.Join(call.SendMsg(req), call.CloseSend())
	}
	for err == nil {
		reply := new(R)
		if err = call.RecvMsg(reply); err == nil {
			err = each(reply)
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

func countMessages(publishRequest []byte) (n int) {
	const messages = 2
	for len(publishRequest) > 0 {
		field, _, size := protowire.ConsumeField(publishRequest)
		if publishRequest = publishRequest[size:]; field == messages {
			n++
		}
	}
	return n
}
