package speztest

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/longrunning/autogen/longrunningpb"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/internal/cache"
)

// schemaVersion is a database's schema from one change to the next.
type schemaVersion struct {
	date time.Time
	// history is equal in two databases only if the same statements made their schemas.
	history string
}

// unknownSchema is a schema that the relay did not see made.
func unknownSchema() schemaVersion {
	return schemaVersion{time.Now().Truncate(time.Microsecond), rand.Text()}
}

// schemaDates follows the schema changes that pass through the relay. With them it fills in
// information_schema.schemata.effective_timestamp, which the emulator leaves at zero.
type schemaDates struct {
	first schemaVersion // stands for what a database had before any of them

	mu      sync.Mutex                 // held during a change, so that no read sees one that has no date yet
	changes map[string][]schemaVersion // by database, oldest first
}

// create forwards a request for a database, and begins its history.
func (s *schemaDates) create(ctx context.Context, x *exchange, req *databasepb.CreateDatabaseRequest, forward backend) error {
	x.onReply(func(reply proto.Message) {
		op, _ := reply.(*longrunningpb.Operation)
		var made databasepb.Database
		if op.GetResponse().UnmarshalTo(&made) != nil {
			return
		}
		version := unknownSchema()
		version.history = extend(req.DatabaseDialect.String(), req.ExtraStatements, req.ProtoDescriptors)
		s.restart(made.Name, version)
	})
	return forward(ctx, x)
}

// restart forgets a database's earlier schemas.
func (s *schemaDates) restart(database string, version schemaVersion) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.changes[database] = []schemaVersion{version}
}

// note forwards a schema change, and keeps its commit times.
func (s *schemaDates) note(ctx context.Context, x *exchange, req *databasepb.UpdateDatabaseDdlRequest, forward backend) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	x.onReply(func(reply proto.Message) {
		op, _ := reply.(*longrunningpb.Operation)
		var done databasepb.UpdateDatabaseDdlMetadata
		_ = op.GetMetadata().UnmarshalTo(&done)    // a change that has none changed nothing
		for _, at := range done.CommitTimestamps { // one for each statement that succeeded
			history := extend(s.find(req.Database, at.AsTime()).history, req.Statements, req.ProtoDescriptors)
			s.changes[req.Database] = append(s.changes[req.Database], schemaVersion{at.AsTime(), history})
		}
	})
	return forward(ctx, x)
}

// extend returns the history of a schema after more statements.
func extend(history string, statements []string, descriptors []byte) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q %q", history, statements, descriptors))
	return string(sum[:])
}

// at returns the schema that a database had at a time.
func (s *schemaDates) at(database string, at time.Time) schemaVersion {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.find(database, at)
}

// find is at, for a caller that holds the lock.
func (s *schemaDates) find(database string, at time.Time) schemaVersion {
	for _, version := range slices.Backward(s.changes[database]) {
		if !version.date.After(at) {
			return version
		}
	}
	return schemaVersion{s.first.date, s.first.history + database}
}

// fill dates the reply to a query for that one column.
func (s *schemaDates) fill(x *exchange) {
	query, _ := x.request.(*sppb.ExecuteSqlRequest)
	if !strings.HasPrefix(query.GetSql(), "SELECT effective_timestamp FROM information_schema.schemata") {
		return
	}
	x.onReply(func(reply proto.Message) {
		rows, _ := reply.(*sppb.PartialResultSet)
		read := rows.GetMetadata().GetTransaction().GetReadTimestamp()
		if read == nil || len(rows.Values) != 1 {
			return
		}
		date := s.at(databaseName(query), read.AsTime()).date
		text := date.UTC().Format(time.RFC3339Nano)
		if rows.Metadata.RowType.Fields[0].Type.Code == sppb.TypeCode_INT64 {
			text = strconv.FormatInt(date.UnixMicro(), 10)
		}
		rows.Values[0] = structpb.NewStringValue(text)
	})
}

// catalogQuery is a query of the information schema, under the schema with a history.
type catalogQuery struct{ history, sql, params string }

// catalogAnswers holds the emulator's replies for every Env of the process, since most tests make the same tables.
var catalogAnswers cache.Cache[catalogQuery, []proto.Message]

// read serves a single read. The emulator takes as long over a query of its information
// schema as over twenty other reads, so Spez's own are answered again from memory.
func (r *relay) read(ctx context.Context, x *exchange) error {
	query, _ := x.request.(*sppb.ExecuteSqlRequest)
	options := query.GetTransaction().GetSingleUse().GetReadOnly()
	if options == nil || query.GetRequestOptions().GetRequestTag() != "spez-catalog" || !strings.Contains(query.Sql, "information_schema.") {
		return r.forward(ctx, x)
	}
	// Beginning a transaction picks the time, and refuses one that has expired.
	txn, err := r.begin(ctx, query.Session, query.Transaction.GetSingleUse())
	if err != nil {
		return err
	}
	at := txn.ReadTimestamp.AsTime()
	if at.After(time.Now()) { // the schema may yet change before then
		return r.forward(ctx, x)
	}
	params, _ := proto.MarshalOptions{Deterministic: true}.Marshal(query.Params) // it has just been unmarshalled
	key := catalogQuery{r.dates.at(databaseName(query), at).history, query.Sql, string(params)}
	if known := catalogAnswers.Get(key); known != nil && time.Since(at) < time.Minute {
		for _, reply := range known {
			reply = proto.Clone(reply)
			announce(reply, &sppb.Transaction{ReadTimestamp: txn.ReadTimestamp})
			if err := x.send(reply); err != nil {
				return err
			}
		}
		return nil
	}
	options.TimestampBound = &sppb.TransactionOptions_ReadOnly_ReadTimestamp{ReadTimestamp: txn.ReadTimestamp}
	answer, bytes := []proto.Message(nil), 0
	x.onReply(func(reply proto.Message) {
		answer, bytes = append(answer, proto.Clone(reply)), bytes+proto.Size(reply)
	})
	if err = r.forward(ctx, x); err == nil {
		catalogAnswers.Put(key, answer, bytes)
	}
	return err
}
