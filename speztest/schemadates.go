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
		s.mu.Lock()
		dates := slices.Concat([]time.Time{s.started}, s.changes[databaseName(query)])
		s.mu.Unlock()
		if dates = slices.DeleteFunc(dates, func(at time.Time) bool { return at.After(read.AsTime()) }); len(dates) == 0 {
			return
		}
		text := dates[len(dates)-1].UTC().Format(time.RFC3339Nano)
		if rows.Metadata.RowType.Fields[0].Type.Code == sppb.TypeCode_INT64 {
			text = strconv.FormatInt(dates[len(dates)-1].UnixMicro(), 10)
		}
		rows.Values[0] = structpb.NewStringValue(text)
	})
}
