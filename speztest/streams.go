package speztest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/googleapis/gax-go/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/internal/changerecord"
)

const (
	// fetchInterval is how often a stream of the relay's making looks for new changes.
	fetchInterval = 50 * time.Millisecond
	// maxQueryAhead is how far in the future a query of a stream with mutable key ranges may end.
	maxQueryAhead = 30 * time.Minute
)

var (
	createStream  = regexp.MustCompile("(?i)^\\s*CREATE\\s+CHANGE\\s+STREAM\\s+[`\"]?(\\w+)")
	mutableOption = regexp.MustCompile(strings.ReplaceAll(`(?i)(OPTIONS|WITH)\s*\(\s*#\s*\)|#\s*,|,\s*#`, "#", `partition_mode\s*=\s*['"]MUTABLE_KEY_RANGE['"]`))
	// timestampText finds the earliest time in the emulator's refusal of an earlier one.
	timestampText = regexp.MustCompile(`\d{4}-\d\d-\d\dT[\d:.]+\+00:00`)
	streamCall    = regexp.MustCompile("(?i)read_(json_|proto_bytes_)?(\\w+)[`\"]?\\s*\\(\\s*[@$](\\w+),\\s*[@$](\\w+),\\s*[@$](\\w+),\\s*[@$](\\w+)")
)

// madeStream is a change stream whose records come from the emulator, and whose partitions from a [family].
type madeStream struct {
	name    string // as its DDL spells it
	mutable bool

	mu      sync.Mutex
	family  *family // nil until the first query
	fetched time.Time
}

func streamKey(req proto.Message, name string) string {
	return databaseName(req) + "/" + strings.ToLower(name)
}

// noteStreams keeps the streams that the relay is to serve, and takes the option that the emulator lacks out of their DDL.
func (r *relay) noteStreams(req *databasepb.UpdateDatabaseDdlRequest) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i, sql := range req.Statements {
		if match := createStream.FindStringSubmatch(sql); match != nil {
			delete(r.streams, streamKey(req, match[1]))
			if req.Statements[i] = mutableOption.ReplaceAllString(sql, ""); req.Statements[i] != sql || r.lineage != nil {
				r.streams[streamKey(req, match[1])] = &madeStream{name: match[1], mutable: req.Statements[i] != sql}
			}
		}
	}
}

func (r *relay) stream(req proto.Message, name string) *madeStream {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.streams[streamKey(req, name)]
}

// showMode adds the partition mode to Spez's query for a stream's options.
func (r *relay) showMode(x *exchange) {
	query, _ := x.request.(*sppb.ExecuteSqlRequest)
	if !strings.HasPrefix(query.GetSql(), "SELECT option_name, option_value FROM information_schema.change_stream_options") {
		return
	}
	if s := r.stream(query, query.Params.GetFields()["p1"].GetStringValue()); s != nil && s.mutable {
		x.onReply(func(reply proto.Message) {
			if rows, _ := reply.(*sppb.PartialResultSet); rows.GetMetadata() != nil {
				rows.Values = slices.Insert(rows.Values, 0, structpb.NewStringValue("partition_mode"), structpb.NewStringValue("MUTABLE_KEY_RANGE"))
			}
		})
	}
}

// streamQuery is a query of a [madeStream].
type streamQuery struct {
	*madeStream
	relay      *relay
	session    string
	postgreSQL bool
	token      string
	start, end time.Time
	heartbeat  time.Duration
}

// streamQuery returns nil unless req reads a stream of the relay's making, with its arguments as parameters.
func (r *relay) streamQuery(req proto.Message) (*streamQuery, error) {
	query, _ := req.(*sppb.ExecuteSqlRequest)
	match := streamCall.FindStringSubmatch(query.GetSql())
	if match == nil || r.stream(req, match[2]) == nil {
		return nil, nil //nolint:nilnil // most requests are something else
	}
	argument := func(i int) string {
		return cmp.Or(query.Params.GetFields()[match[3+i]], query.Params.GetFields()["p"+match[3+i]]).GetStringValue()
	}
	q := &streamQuery{madeStream: r.stream(req, match[2]), relay: r, session: query.Session, postgreSQL: match[1] != "", token: argument(2)}
	q.start, _ = time.Parse(time.RFC3339Nano, argument(0)) // the emulator refuses a zero start
	q.end, _ = time.Parse(time.RFC3339Nano, argument(1))
	millis, _ := strconv.Atoi(argument(3))
	switch q.heartbeat = time.Duration(millis) * time.Millisecond; {
	case q.postgreSQL && q.mutable == strings.EqualFold(match[1], "json_"):
		return nil, status.Errorf(codes.NotFound, "function spanner.read_%s%s does not exist", match[1], match[2])
	case q.mutable && (q.end.Before(q.start) || time.Until(q.end) > maxQueryAhead):
		return nil, invalid("end_timestamp is required, from start_timestamp to %v from now.", maxQueryAhead)
	}
	return q, nil
}

// serve answers the query.
func (q *streamQuery) serve(ctx context.Context, send func(proto.Message) error) error {
	_, column, err := q.emulated(ctx, "", q.start, q.start) // it knows whether the stream has that time
	if err != nil {
		return err
	}
	reply := &sppb.PartialResultSet{Metadata: &sppb.ResultSetMetadata{RowType: &sppb.StructType{Fields: []*sppb.StructType_Field{{Name: "ChangeRecord", Type: q.rowType(column)}}}}}
	for next, told, silent := 0, q.start, false; ; {
		records, sealed, ended, err := q.after(ctx, next)
		if err != nil {
			return err
		}
		next += len(records)
		records = slices.DeleteFunc(slices.Clone(records), func(r changerecord.Record) bool {
			return r.Time().Before(q.start) || !q.end.IsZero() && r.Time().After(q.end)
		})
		if n := len(records); n > 0 && records[n-1].End != nil && q.withholdsEnd() {
			records, silent = records[:n-1], true
		}
		if ended = ended && !silent || !q.end.IsZero() && !sealed.Before(q.end); len(records) > 0 {
			told = records[len(records)-1].Time()
		} else if !ended && !silent && sealed.Sub(told) >= q.heartbeat {
			records, told = []changerecord.Record{{Heartbeat: &changerecord.Heartbeat{Time: sealed}}}, sealed
		}
		for _, record := range records {
			row, err := q.encode(column, record)
			if err != nil {
				return err
			}
			reply.Values = append(reply.Values, row)
		}
		if len(records) > 0 || ended {
			if err := send(reply); err != nil || ended {
				return err
			}
			reply = &sppb.PartialResultSet{}
		}
		if err := gax.Sleep(ctx, fetchInterval); err != nil {
			return status.FromContextError(err).Err()
		}
	}
}

// withholdsEnd reports whether the query is to leave out its partition's end record.
func (q *streamQuery) withholdsEnd() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	p := q.family.byToken[q.token]
	first := !p.endReached
	p.endReached = true
	return first && q.family.LateEnds
}

// after returns the partition's records but the first n, the time up to which there are no others, and whether it has ended.
func (q *streamQuery) after(ctx context.Context, n int) (_ []changerecord.Record, sealed time.Time, ended bool, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if time.Since(q.fetched) > fetchInterval || q.start.After(q.family.sealed) {
		if err := q.fetch(ctx); err != nil {
			return nil, sealed, false, err
		}
	}
	p := q.family.byToken[q.token]
	switch {
	case q.token == "":
		return q.family.listing(q.start), sealed, true, nil
	case p == nil:
		return nil, sealed, false, invalid("Invalid partition token.")
	case q.start.Before(p.start) || !p.end.IsZero() && q.start.After(p.end):
		return nil, sealed, false, status.Error(codes.OutOfRange, "Specified start_timestamp is invalid for the partition.")
	}
	return p.records[n:], q.family.sealed, !p.end.IsZero(), nil
}

// fetch brings the family up to the present.
func (q *streamQuery) fetch(ctx context.Context) error {
	now, err := q.relay.begin(ctx, q.session, &sppb.TransactionOptions{Mode: &sppb.TransactionOptions_ReadOnly_{ReadOnly: &sppb.TransactionOptions_ReadOnly{}}})
	if err != nil {
		return err
	}
	if q.family == nil {
		_, _, refusal := q.emulated(ctx, "", time.Unix(0, 0), time.Unix(0, 0))
		created, err := time.Parse(time.RFC3339Nano, timestampText.FindString(fmt.Sprint(refusal)))
		if err != nil {
			return status.Errorf(codes.Internal, "speztest cannot tell when the stream was created: %v", refusal)
		}
		created = created.Add(time.Microsecond - 1).Truncate(time.Microsecond)
		q.family = newFamily(*cmp.Or(q.relay.lineage, &Lineage{}), q.mutable, created)
	}
	from, until := q.family.sealed, now.ReadTimestamp.AsTime().Truncate(time.Microsecond)
	var changes []*changerecord.Change
	tokens, starts := []string{""}, map[string]time.Time{"": from}
	for i := 0; i < len(tokens); i++ {
		records, _, err := q.emulated(ctx, tokens[i], starts[tokens[i]], until)
		if err != nil {
			return err
		}
		for _, r := range records {
			if r.Change != nil && r.Time().After(from) {
				changes = append(changes, r.Change)
			}
			for _, child := range cmp.Or(r.Children, &changerecord.Children{}).Partitions {
				if starts[child.Token].IsZero() && !r.Time().After(until) {
					tokens, starts[child.Token] = append(tokens, child.Token), r.Time()
				}
			}
		}
	}
	slices.SortFunc(changes, func(a, b *changerecord.Change) int {
		return cmp.Or(a.CommitTime.Compare(b.CommitTime), changerecord.CompareSequences(a.Sequence, b.Sequence))
	})
	for len(changes) > 0 {
		n := 1
		for n < len(changes) && changes[n].CommitTime.Equal(changes[0].CommitTime) {
			n++
		}
		q.family.commit(changes[:n])
		changes = changes[n:]
	}
	q.family.sealed, q.fetched = until, time.Now()
	return nil
}

// emulated reads one of the emulator's own partitions.
func (q *streamQuery) emulated(ctx context.Context, token string, start, end time.Time) (records []changerecord.Record, column *sppb.Type, err error) {
	sql := "SELECT ChangeRecord FROM `READ_%s`('%s', '%s', %s, 300000)"
	if token = "'" + token + "'"; token == "''" {
		token = "NULL"
	}
	if q.postgreSQL {
		sql = `SELECT * FROM spanner."read_json_%s"('%s'::timestamptz, '%s'::timestamptz, %s::text, 300000, NULL::text[])`
	}
	sql = fmt.Sprintf(sql, q.name, start.Format(time.RFC3339Nano), end.Format(time.RFC3339Nano), token)
	return q.relay.records(ctx, q.session, sql)
}

// records runs a query of one of the emulator's change streams to its end. It returns the type of its column too.
func (r *relay) records(
	ctx context.Context, session, sql string,
) (records []changerecord.Record, column *sppb.Type, err error) {
	stream, err := r.client.ExecuteStreamingSql(ctx, &sppb.ExecuteSqlRequest{Session: session, Sql: sql})
	for err == nil {
		var m *sppb.PartialResultSet
		if m, err = stream.Recv(); m.GetMetadata() != nil {
			column = m.Metadata.RowType.Fields[0].Type
		}
		if m.GetChunkedValue() {
			return nil, nil, status.Error(codes.Unimplemented, "speztest makes no partitions for change records of a megabyte or more")
		}
		for _, v := range m.GetValues() {
			more, err := changerecord.Decode(column, v)
			if err != nil {
				return nil, nil, err
			}
			records = append(records, more...)
		}
	}
	if errors.Is(err, io.EOF) {
		return records, column, nil
	}
	return nil, nil, err
}
