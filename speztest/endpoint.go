package speztest

import (
	"context"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// endpoint is the pair of addresses that one caller talks to.
type endpoint struct{ grpc, http string }

func (e *Env) endpoint(caller string) *endpoint {
	at, err := e.listen(caller, 0)
	if err != nil {
		panic(err) // out of ports or files, which httptest treats the same way
	}
	return at
}

// listen returns the caller's endpoint, opening it the first time.
func (e *Env) listen(caller string, port int) (*endpoint, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if at := e.endpoints[caller]; at != nil {
		return at, nil
	}
	var listeners [2]net.Listener
	for i := range listeners {
		l, err := new(net.ListenConfig).Listen(context.Background(), "tcp", "127.0.0.1:"+strconv.Itoa(port))
		if err != nil {
			return nil, fmt.Errorf("open a port for the local stack: %w", err)
		}
		listeners[i] = l
		e.cleanups = append(e.cleanups, func() error { _ = l.Close(); return nil })
		if port != 0 {
			port++
		}
	}
	rpc := grpc.NewServer(
		grpc.UnknownServiceHandler(func(_ any, s grpc.ServerStream) error { return e.serveRPC(caller, s) }),
		grpc.MaxRecvMsgSize(math.MaxInt32), grpc.StatsHandler(connWatcher{}), grpc.WaitForHandlers(true),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}))
	web := &http.Server{Handler: e.storageHandler(caller), ReadHeaderTimeout: time.Minute}
	go func() { _ = rpc.Serve(listeners[0]) }()
	go func() { _ = web.Serve(listeners[1]) }()
	e.cleanups = append(e.cleanups, func() error { rpc.Stop(); return web.Close() })
	e.endpoints[caller] = &endpoint{grpc: listeners[0].Addr().String(), http: listeners[1].Addr().String()}
	return e.endpoints[caller], nil
}

// exchange is one gRPC call on its way to a backend, which may alter request.
type exchange struct {
	method  protoreflect.MethodDescriptor
	request proto.Message
	recv    func() (proto.Message, error) // the later requests of a client stream
	send    func(proto.Message) error
}

// onReply passes each reply through f on its way to the client.
func (x *exchange) onReply(f func(proto.Message)) {
	send := x.send
	x.send = func(m proto.Message) error {
		f(m)
		return send(m)
	}
}

type backend func(context.Context, *exchange) error

// serveRPC takes every gRPC call through the faults and the limits to its backend.
func (e *Env) serveRPC(caller string, stream grpc.ServerStream) error {
	ctx := stream.Context()
	name, _ := grpc.MethodFromServerStream(stream)
	desc, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(strings.ReplaceAll(name[1:], "/", ".")))
	method, ok := desc.(protoreflect.MethodDescriptor)
	if !ok {
		return status.Errorf(codes.Unimplemented, "the local stack does not serve %s", name)
	}
	x := &exchange{method: method, send: func(m proto.Message) error { return stream.SendMsg(m) }}
	x.recv = func() (proto.Message, error) {
		m := newMessage(method.Input())
		return m, stream.RecvMsg(m)
	}
	var err error
	if x.request, err = x.recv(); err != nil {
		return err
	}
	call := Call{Method: string(method.Name()), Caller: caller, Database: databaseID(x.request), Request: x.request}
	struck := e.faults.strike(call)
	if err := struck.before(ctx); err != nil {
		return err
	}
	if err := checkLimits(x.request); err != nil {
		return err
	}
	serve := e.pubsub
	if strings.HasPrefix(name, "/google.spanner.") || strings.HasPrefix(name, "/google.longrunning.") || call.Database != "" {
		serve = e.spanner
	}
	x.onReply(e.rowCounter())
	return struck.around(ctx, x, serve)
}

func newMessage(desc protoreflect.MessageDescriptor) proto.Message {
	// The package that registered the method registered its messages too.
	t, _ := protoregistry.GlobalTypes.FindMessageByName(desc.FullName())
	return t.New().Interface()
}

// forwardTo returns a backend that passes calls on to conn unchanged.
func forwardTo(conn *grpc.ClientConn) backend {
	return func(ctx context.Context, x *exchange) error {
		ctx, cancel := context.WithCancel(withRoutingHeaders(ctx))
		defer cancel()
		name := fmt.Sprintf("/%s/%s", x.method.Parent().FullName(), x.method.Name())
		up, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, name, grpc.MaxCallRecvMsgSize(math.MaxInt32))
		if err != nil {
			return err
		}
		_ = up.SendMsg(x.request) // a failure to send shows when receiving
		if x.method.IsStreamingClient() {
			go func() {
				for m, err := x.recv(); err == nil && up.SendMsg(m) == nil; m, err = x.recv() {
					continue
				}
				_ = up.CloseSend()
			}()
		} else {
			_ = up.CloseSend()
		}
		for {
			m := newMessage(x.method.Output())
			if err := up.RecvMsg(m); err == io.EOF { //nolint:errorlint // gRPC returns it bare.
				return nil
			} else if err != nil {
				return err
			}
			if err := x.send(m); err != nil {
				return err
			}
		}
	}
}

// withRoutingHeaders passes on the headers that Google's front end routes by.
func withRoutingHeaders(ctx context.Context) context.Context {
	out := metadata.MD{}
	for _, key := range [...]string{"x-goog-request-params", "google-cloud-resource-prefix"} {
		out.Set(key, metadata.ValueFromIncomingContext(ctx, key)...)
	}
	return metadata.NewOutgoingContext(ctx, out)
}

// connWatcher tells backends when a client's connection has ended, so that
// they need not wait out what a killed process held.
type connWatcher struct{}

type connKey struct{}

func (connWatcher) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context {
	return context.WithValue(ctx, connKey{}, make(chan struct{}))
}

func (connWatcher) HandleConn(ctx context.Context, s stats.ConnStats) {
	if _, ok := s.(*stats.ConnEnd); ok {
		close(connEnded(ctx))
	}
}

func (connWatcher) TagRPC(ctx context.Context, _ *stats.RPCTagInfo) context.Context { return ctx }
func (connWatcher) HandleRPC(context.Context, stats.RPCStats)                       {}

// connEnded returns a channel that is closed when the call's connection ends.
func connEnded(ctx context.Context) chan struct{} {
	ended, _ := ctx.Value(connKey{}).(chan struct{})
	return ended
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
