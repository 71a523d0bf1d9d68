package speztest

import (
	"cmp"
	"context"
	"path"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// Call is one request to Spanner, Pub/Sub or Storage.
type Call struct {
	// Method is the gRPC method's short name, such as Commit, StreamingRead,
	// ExecuteStreamingSql or Publish. Storage has WriteObject, ReadObject,
	// GetObject, DeleteObject, ListObjects, CreateBucket and GetBucket.
	Method string
	// Caller is the name given to [Env.EnvironFor] and its kin, or empty.
	Caller string
	// Database is the id of the Spanner database, for a call that has one.
	Database string
	// Object is a Storage object's name, or the prefix of a listing.
	Object string
	// Request is the gRPC request, or the first of a stream. Do not change it.
	// It is nil for Storage.
	Request proto.Message
}

// Fault says which calls to disturb, and how. One that only chooses calls is a
// way to watch them.
type Fault struct {
	// Method, Caller and Match choose the calls. Each that is set must agree.
	// Match runs concurrently, and holds the call up until it returns.
	Method, Caller string
	Match          func(Call) bool
	// Times is how many calls to disturb. Zero means all.
	Times int

	// Delay holds the call this long. Stall holds it until the fault is removed.
	Delay time.Duration
	Stall bool
	// Err then fails the call. Make it with [status.Error]; Storage answers
	// with the like HTTP status. The clients retry some codes by themselves.
	Err error

	// By default all that happens before the service sees the call.
	//
	// DropReply moves it to after the service has carried the call out, and
	// sends Err in place of the reply. Err defaults to DeadlineExceeded.
	DropReply bool
	// After moves it to the middle of a stream, once this many messages have
	// reached the client. A message from Spanner holds up to 128 rows. For
	// Storage it counts the bytes of an upload or download, and Err cuts the
	// connection.
	After int
}

// ReadOnly returns a fault that refuses every write and schema change in a
// database, as Spanner does for an account with only roles/spanner.databaseReader.
// The database is given by id or by full name.
func ReadOnly(database string) Fault {
	return Fault{
		Match: func(c Call) bool { return c.Database == path.Base(database) && writes(c.Request) },
		Err:   status.Errorf(codes.PermissionDenied, "Caller is missing IAM permission spanner.databases.write on resource %s.", database),
	}
}

func writes(request proto.Message) bool {
	switch r := request.(type) {
	case *sppb.CommitRequest, *sppb.BatchWriteRequest, *databasepb.UpdateDatabaseDdlRequest:
		return true
	case *sppb.BeginTransactionRequest:
		return r.GetOptions().GetReadOnly() == nil
	case transactional:
		begin := r.GetTransaction().GetBegin()
		return begin != nil && begin.GetReadOnly() == nil
	}
	return false
}

// Inject disturbs the chosen calls to e from now on. The function that it
// returns ends that, and lets the calls go that the fault holds.
func (e *Env) Inject(f Fault) (remove func()) {
	if f.DropReply && f.Err == nil {
		f.Err = status.Error(codes.DeadlineExceeded, "speztest dropped the reply")
	}
	in := &injected{Fault: f, removed: make(chan struct{})}
	in.remove = sync.OnceFunc(func() {
		e.faults.mu.Lock()
		defer e.faults.mu.Unlock()
		e.faults.active = slices.DeleteFunc(slices.Clone(e.faults.active), func(other *injected) bool { return other == in })
		close(in.removed)
	})
	e.faults.mu.Lock()
	defer e.faults.mu.Unlock()
	e.faults.active = append(slices.Clone(e.faults.active), in)
	return in.remove
}

// Count returns how many calls of a method have reached e, failed ones included.
func (e *Env) Count(method string) int {
	e.faults.mu.Lock()
	defer e.faults.mu.Unlock()
	return e.faults.counts[method]
}

type faults struct {
	mu     sync.Mutex
	active []*injected // replaced, never changed in place
	counts map[string]int
}

type injected struct {
	Fault
	hits    atomic.Int64
	removed chan struct{}
	remove  func()
}

func (fs *faults) removeAll() {
	fs.mu.Lock()
	active := fs.active
	fs.mu.Unlock()
	for _, f := range active {
		f.remove()
	}
}

// strike counts a call and returns the faults that choose it.
func (fs *faults) strike(c Call) strikes {
	fs.mu.Lock()
	fs.counts[c.Method]++
	active := fs.active
	fs.mu.Unlock()

	var struck strikes
	for _, f := range active {
		if cmp.Or(f.Method, c.Method) == c.Method && cmp.Or(f.Caller, c.Caller) == c.Caller &&
			(f.Match == nil || f.Match(c)) && (f.Times == 0 || f.hits.Add(1) <= int64(f.Times)) {
			struck = append(struck, f)
		}
	}
	return struck
}

// strikes are the faults of one call, in the order of their injection.
type strikes []*injected

func (s strikes) before(ctx context.Context) error {
	return s.apply(ctx, func(f *injected) bool { return !f.DropReply && f.After == 0 })
}

// during applies the faults whose After lies in (from, to].
func (s strikes) during(ctx context.Context, from, to int) error {
	return s.apply(ctx, func(f *injected) bool { return !f.DropReply && from < f.After && f.After <= to })
}

func (s strikes) after(ctx context.Context) error { return s.apply(ctx, dropsReply) }

func dropsReply(f *injected) bool { return f.DropReply }

func (s strikes) apply(ctx context.Context, due func(*injected) bool) error {
	for _, f := range s {
		if !due(f) {
			continue
		}
		var delayed <-chan time.Time
		if !f.Stall {
			delayed = time.After(f.Delay)
		}
		select {
		case <-delayed:
		case <-f.removed:
		case <-ctx.Done():
			return status.FromContextError(ctx.Err()).Err()
		}
		if f.Err != nil {
			return f.Err
		}
	}
	return nil
}

// around serves a gRPC call with the faults that act on its replies.
func (s strikes) around(ctx context.Context, x *exchange, serve backend) error {
	if len(s) == 0 {
		return serve(ctx, x)
	}
	x.request = proto.Clone(x.request) // a Match may have kept it
	if slices.ContainsFunc(s, dropsReply) {
		x.send = func(proto.Message) error { return nil }
		if err := serve(ctx, x); err != nil {
			return err
		}
		return s.after(ctx)
	}
	send, sent := x.send, 0
	x.send = func(m proto.Message) error {
		if err := send(m); err != nil {
			return err
		}
		sent++
		return s.during(ctx, sent-1, sent)
	}
	return serve(ctx, x)
}
