package speztest

import (
	"bytes"
	"context"
	"encoding/binary"
	"path"
	"regexp"
	"sync"
	"time"

	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// relay makes the Spanner emulator fit for today's client, which runs all its
// transactions on one session. The emulator keeps one transaction per session,
// and one that writes per database. So writers take turns at a gate, and a
// read-only transaction becomes single reads at its timestamp, which its id
// carries. The relay keeps nothing for a reader, as it never hears of its end.
type relay struct {
	client  sppb.SpannerClient
	forward backend
	dates   schemaDates
	lineage *Lineage

	mu       sync.Mutex
	gates    map[string]*gate       // by database
	sessions map[string]string      // by database: where read-only transactions begin
	streams  map[string]*madeStream // by streamKey
}

func newRelay(conn *grpc.ClientConn, lineage *Lineage) *relay {
	return &relay{
		lineage: lineage, streams: map[string]*madeStream{},
		client: sppb.NewSpannerClient(conn), forward: forwardTo(conn), gates: map[string]*gate{}, sessions: map[string]string{},
		dates: schemaDates{first: unknownSchema(), changes: map[string][]schemaVersion{}},
	}
}

// transactional is a request that runs in a transaction of its choosing.
type transactional interface {
	proto.Message
	GetSession() string
	GetTransaction() *sppb.TransactionSelector
}

func (r *relay) serve(ctx context.Context, x *exchange) error {
	switch req := x.request.(type) {
	case *sppb.CreateSessionRequest:
		session, err := r.client.CreateSession(ctx, req)
		if err != nil {
			return err
		}
		session.Multiplexed = req.GetSession().GetMultiplexed() // the emulator forgets it, and Node.js's client goes by it
		return x.send(session)
	case *sppb.BeginTransactionRequest:
		txn, err := r.begin(ctx, req.Session, req.Options)
		if err != nil {
			return err
		}
		return x.send(txn)
	case *sppb.CommitRequest:
		return r.commit(ctx, x, req)
	case *sppb.RollbackRequest:
		r.gate(req).rollback(ctx, req.TransactionId)
		return x.send(newMessage(x.method.Output()))
	case *databasepb.UpdateDatabaseDdlRequest:
		r.noteStreams(req)
		return r.gate(req).alone(ctx, func(ctx context.Context) error { return r.dates.note(ctx, x, req, r.forward) })
	case *databasepb.CreateDatabaseRequest:
		return r.dates.create(ctx, x, req, r.forward)
	case *databasepb.DropDatabaseRequest:
		defer func() { r.dates.restart(req.Database, unknownSchema()) }()
	case *sppb.BatchWriteRequest:
		return r.gate(req).alone(ctx, func(ctx context.Context) error { return r.forward(ctx, x) })
	case transactional:
		return r.statement(ctx, x, req)
	}
	return r.forward(ctx, x)
}

func (r *relay) begin(ctx context.Context, session string, opts *sppb.TransactionOptions) (*sppb.Transaction, error) {
	req := &sppb.BeginTransactionRequest{Session: session, Options: opts}
	if opts.GetReadOnly() == nil {
		return r.gate(req).begin(ctx, req)
	}
	opts.GetReadOnly().ReturnReadTimestamp = true
	var txn *sppb.Transaction
	err := r.withSession(ctx, databaseName(req), func(session string) (err error) {
		txn, err = r.client.BeginTransaction(ctx, &sppb.BeginTransactionRequest{Session: session, Options: opts})
		return err
	})
	if err != nil {
		return nil, err
	}
	id := binary.BigEndian.AppendUint64([]byte(readOnlyMark), uint64(txn.ReadTimestamp.AsTime().UnixNano()))
	txn.Id = append(id, txn.Id...)
	return txn, nil
}

// A read-only transaction's id is this mark, its timestamp and the emulator's id.
const readOnlyMark = "read-only:"

func parseReadOnly(id []byte) (at time.Time, emulatorID []byte, ok bool) {
	rest, ok := bytes.CutPrefix(id, []byte(readOnlyMark))
	if !ok || len(rest) < 8 {
		return time.Time{}, nil, false
	}
	return time.Unix(0, int64(binary.BigEndian.Uint64(rest))), rest[8:], true
}

// withSession calls f with the relay's own session of a database, and with a
// new one if the emulator has let that expire.
func (r *relay) withSession(ctx context.Context, database string, f func(session string) error) error {
	r.mu.Lock()
	name := r.sessions[database]
	r.mu.Unlock()
	if name != "" {
		if err := f(name); status.Code(err) != codes.NotFound {
			return err
		}
	}
	session, err := r.client.CreateSession(ctx, &sppb.CreateSessionRequest{Database: database})
	if err != nil {
		return err
	}
	r.mu.Lock()
	r.sessions[database] = session.Name
	r.mu.Unlock()
	return f(session.Name)
}

// statement serves a read, a query or DML.
func (r *relay) statement(ctx context.Context, x *exchange, req transactional) error {
	if resumed, ok := req.(interface{ GetResumeToken() []byte }); ok && len(resumed.GetResumeToken()) > 0 {
		return status.Error(codes.Aborted, "the stream broke, and the Spanner emulator cannot resume one: read again")
	}
	if q, err := r.streamQuery(req); err != nil {
		return err
	} else if q != nil {
		return q.serve(ctx, splitRows(x.send))
	}
	x.send = r.mendLineage(ctx, req, splitRows(x.send))
	r.showMode(x)
	r.dates.fill(x)
	selector := req.GetTransaction()
	if opts := selector.GetBegin(); opts != nil {
		txn, err := r.begin(ctx, req.GetSession(), opts)
		if err != nil {
			return err
		}
		selector.Selector = &sppb.TransactionSelector_Id{Id: txn.Id}
		announced := false
		x.onReply(func(m proto.Message) { announced = announced || announce(m, txn) })
		defer func() {
			if !announced { // the client cannot end what it never heard of
				r.gate(req).rollback(ctx, txn.Id)
			}
		}()
	}
	if selector.GetId() == nil {
		return r.read(ctx, x)
	}
	at, emulatorID, ok := parseReadOnly(selector.GetId())
	if !ok {
		return r.gate(req).within(selector.GetId(), func() error { return r.forward(ctx, x) })
	}
	if partitioned(req) { // the emulator checks these against the real transaction
		selector.Selector = &sppb.TransactionSelector_Id{Id: emulatorID}
		return r.withSession(ctx, databaseName(req), func(session string) error {
			m := req.ProtoReflect()
			m.Set(m.Descriptor().Fields().ByName("session"), protoreflect.ValueOfString(session))
			return r.forward(ctx, x)
		})
	}
	selector.Selector = &sppb.TransactionSelector_SingleUse{SingleUse: &sppb.TransactionOptions{
		Mode: &sppb.TransactionOptions_ReadOnly_{ReadOnly: &sppb.TransactionOptions_ReadOnly{
			TimestampBound: &sppb.TransactionOptions_ReadOnly_ReadTimestamp{ReadTimestamp: timestamppb.New(at)},
		}},
	}}
	return r.read(ctx, x)
}

func partitioned(req proto.Message) bool {
	switch r := req.(type) {
	case *sppb.PartitionQueryRequest, *sppb.PartitionReadRequest:
		return true
	case interface{ GetPartitionToken() []byte }:
		return len(r.GetPartitionToken()) > 0
	}
	return false
}

// announce tells the client, in a reply's metadata, which transaction its
// statement began. It reports whether the reply had a place for that.
func announce(reply proto.Message, txn *sppb.Transaction) bool {
	if batch, ok := reply.(*sppb.ExecuteBatchDmlResponse); ok && len(batch.ResultSets) > 0 {
		reply = batch.ResultSets[0]
	}
	r, ok := reply.(interface {
		GetMetadata() *sppb.ResultSetMetadata
	})
	if !ok || r.GetMetadata() == nil {
		return false
	}
	r.GetMetadata().Transaction = txn
	return true
}

func (r *relay) commit(ctx context.Context, x *exchange, req *sppb.CommitRequest) error {
	resp, err := r.gate(req).commit(ctx, req.GetTransactionId(), func(ctx context.Context) (*sppb.CommitResponse, error) {
		if err := r.checkMutations(ctx, req); err != nil {
			return nil, err
		}
		return r.client.Commit(ctx, req)
	})
	if err != nil {
		return err
	}
	return x.send(resp)
}

func (r *relay) gate(req proto.Message) *gate {
	r.mu.Lock()
	defer r.mu.Unlock()
	name := databaseName(req)
	if r.gates[name] == nil {
		r.gates[name] = newGate(r.client)
	}
	return r.gates[name]
}

var databasePath = regexp.MustCompile(`^projects/[^/]+/instances/[^/]+/databases/[^/]+`)

// databaseName returns the full name of the database that a request is about, or "".
func databaseName(req proto.Message) string {
	var name string
	switch r := req.(type) {
	case interface{ GetSession() string }:
		name = r.GetSession()
	case interface{ GetDatabase() string }:
		name = r.GetDatabase()
	case interface{ GetName() string }:
		name = r.GetName()
	case interface{ GetResource() string }:
		name = r.GetResource()
	}
	return databasePath.FindString(name)
}

func databaseID(req proto.Message) string {
	_, id := path.Split(databaseName(req))
	return id
}
