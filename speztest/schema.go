package speztest

import (
	"context"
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
)

// schemaDates fills in information_schema.schemata.effective_timestamp, which the
// emulator leaves at zero, from the schema changes that pass through the relay.
type schemaDates struct {
	started time.Time // stands for the date of a database's first schema

	mu      sync.Mutex             // held during a change, so that no read sees one that has no date yet
	changes map[string][]time.Time // by database, oldest first
}

// note forwards a schema change, and keeps its commit times.
func (s *schemaDates) note(ctx context.Context, x *exchange, forward backend) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	x.onReply(func(reply proto.Message) {
		op, _ := reply.(*longrunningpb.Operation)
		var done databasepb.UpdateDatabaseDdlMetadata
		_ = op.GetMetadata().UnmarshalTo(&done) // a change that has none changed nothing
		for _, at := range done.CommitTimestamps {
			s.changes[databaseName(x.request)] = append(s.changes[databaseName(x.request)], at.AsTime())
		}
	})
	return forward(ctx, x)
}

// dateAt returns when the schema that a database had at a time took effect.
func (s *schemaDates) dateAt(database string, at time.Time) time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, date := range slices.Backward(s.changes[database]) {
		if !date.After(at) {
			return date
		}
	}
	return s.started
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
		date := s.dateAt(databaseName(query), read.AsTime())
		text := date.UTC().Format(time.RFC3339Nano)
		if rows.Metadata.RowType.Fields[0].Type.Code == sppb.TypeCode_INT64 {
			text = strconv.FormatInt(date.UnixMicro(), 10)
		}
		rows.Values[0] = structpb.NewStringValue(text)
	})
}

// catalogQuery is a query of the information schema, under one version of the schema.
type catalogQuery struct {
	database, sql, params string
	schema                time.Time
}

// catalogAnswer is the emulator's answer, and the time that it read at.
type catalogAnswer struct {
	replies []proto.Message
	at      time.Time
}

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
	key := catalogQuery{databaseName(query), query.Sql, string(params), r.dates.dateAt(databaseName(query), at)}
	if known := r.answers.Get(key); known != nil && !at.Before(known.at) && time.Since(at) < time.Minute {
		for _, reply := range known.replies {
			reply = proto.Clone(reply)
			announce(reply, &sppb.Transaction{ReadTimestamp: txn.ReadTimestamp})
			if err := x.send(reply); err != nil {
				return err
			}
		}
		return nil
	}
	options.TimestampBound = &sppb.TransactionOptions_ReadOnly_ReadTimestamp{ReadTimestamp: txn.ReadTimestamp}
	answer, bytes := &catalogAnswer{at: at}, 0
	x.onReply(func(reply proto.Message) {
		answer.replies, bytes = append(answer.replies, proto.Clone(reply)), bytes+proto.Size(reply)
	})
	if err = r.forward(ctx, x); err == nil {
		r.answers.Put(key, answer, bytes)
	}
	return err
}

// dropped gives the next database of that name a schema of its own.
func (s *schemaDates) dropped(database string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.changes[database] = []time.Time{time.Now().Truncate(time.Microsecond)}
}
