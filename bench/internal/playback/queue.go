package playback

import (
	"cmp"
	"context"
	"encoding/binary"
	"math"
	"strconv"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/spanner"
	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"github.com/google/btree"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// Queue is the table of a queue's messages. It can be read by key, and by ranges of its state index.
type Queue struct {
	// CountOnly makes it forget what is written, for a benchmark that only sends.
	CountOnly bool

	table   string
	columns []*sppb.StructType_Field
	places  map[string]int

	mu       sync.Mutex
	inserted int
	rows     map[rowKey]row
	byState  *btree.BTreeG[entry]
}

type rowKey struct{ hash, message string }

func keyOf(parts []*structpb.Value) rowKey {
	return rowKey{parts[0].GetStringValue(), parts[1].GetStringValue()}
}

// row has a value for each column.
type row []*structpb.Value

type entry struct {
	key string
	row row
}

// stateIndex is the key of the index, which ends with that of the table.
var stateIndex = []string{"state", "shard", "due_at", "changed_at", "seq", "key_hash", "message_key"}

// NewQueue returns an empty table with the columns of one that exists.
func NewQueue(ctx context.Context, client *spanner.Client, table string) (*Queue, error) {
	rows := client.Single().Query(ctx, spanner.NewStatement("SELECT * FROM "+table+" LIMIT 0"))
	if err := rows.Do(func(*spanner.Row) error { return nil }); err != nil {
		return nil, err
	}
	q := &Queue{
		table: table, columns: rows.Metadata.RowType.Fields, places: map[string]int{}, rows: map[rowKey]row{},
		byState: btree.NewG(32, func(a, b entry) bool { return a.key < b.key }),
	}
	for i, c := range q.columns {
		q.places[c.Name] = i
	}
	return q, nil
}

// Counts returns how many messages were ever inserted, and how many of them are left.
func (q *Queue) Counts() (inserted, left int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for key := range q.rows {
		if key.message != "" { // the queue's own rows have none
			left++
		}
	}
	return q.inserted, left
}

// indexKey encodes the leading parts of a key of the index, so that the texts sort as the keys do.
func (q *Queue) indexKey(parts []*structpb.Value) string {
	var key []byte
	for i, part := range parts {
		switch text := part.GetStringValue(); q.columns[q.places[stateIndex[i]]].Type.Code {
		case sppb.TypeCode_INT64:
			n, _ := strconv.ParseInt(text, 10, 64) // NULL counts as zero
			key = binary.BigEndian.AppendUint64(key, uint64(n)+1<<63)
		case sppb.TypeCode_TIMESTAMP: // without the zone, a shorter fraction sorts first
			key = append(append(key, strings.TrimSuffix(text, "Z")...), 0)
		default:
			key = append(append(key, text...), 0)
		}
	}
	return string(key)
}

func (q *Queue) entryOf(r row) entry { return entry{q.indexKey(q.appendValues(nil, r, stateIndex)), r} }

func (q *Queue) appendValues(values []*structpb.Value, r row, columns []string) []*structpb.Value {
	for _, name := range columns {
		values = append(values, cmp.Or(r[q.places[name]], null))
	}
	return values
}

var null = structpb.NewNullValue()

func (q *Queue) read(req *sppb.ReadRequest) *sppb.PartialResultSet {
	q.mu.Lock()
	defer q.mu.Unlock()
	reply := &sppb.PartialResultSet{Metadata: &sppb.ResultSetMetadata{
		RowType: new(sppb.StructType), Transaction: &sppb.Transaction{ReadTimestamp: timestamppb.Now()},
	}}
	for _, name := range req.Columns {
		reply.Metadata.RowType.Fields = append(reply.Metadata.RowType.Fields, q.columns[q.places[name]])
	}
	for _, key := range req.KeySet.Keys {
		if r := q.rows[keyOf(key.Values)]; r != nil {
			reply.Values = q.appendValues(reply.Values, r, req.Columns)
		}
	}
	const afterAll = "\xff\xff\xff\xff\xff\xff\xff\xff\xff"
	room := cmp.Or(req.Limit, math.MaxInt64)
	for _, keys := range req.KeySet.Ranges { // the queue asks for them in order, and closed
		from, to := q.indexKey(keys.GetStartClosed().GetValues()), q.indexKey(keys.GetEndClosed().GetValues())
		q.byState.AscendRange(entry{key: from}, entry{key: to + afterAll}, func(e entry) bool {
			if room--; room >= 0 {
				reply.Values = q.appendValues(reply.Values, e.row, req.Columns)
			}
			return room > 0
		})
	}
	return reply
}

// apply carries out the mutations of its own table, and returns the others.
func (q *Queue) apply(all []*sppb.Mutation) (others []*sppb.Mutation, committed *timestamppb.Timestamp) {
	q.mu.Lock()
	defer q.mu.Unlock()
	now := time.Now().UTC()
	stamp := structpb.NewStringValue(now.Format(time.RFC3339Nano))
	for _, m := range all {
		switch w := cmp.Or(m.GetInsert(), m.GetUpdate(), m.GetInsertOrUpdate(), m.GetReplace()); q.table {
		case m.GetDelete().GetTable():
			for _, key := range m.GetDelete().KeySet.Keys {
				q.remove(keyOf(key.Values))
			}
		case w.GetTable():
			if m.GetInsert() != nil {
				q.inserted += len(w.Values)
			}
			for i := 0; i < len(w.Values) && !q.CountOnly; i++ {
				q.write(w.Columns, w.Values[i].Values, stamp)
			}
		default:
			others = append(others, m)
		}
	}
	return others, timestamppb.New(now)
}

// write takes the columns as the queue gives them, with the key first.
func (q *Queue) write(columns []string, values []*structpb.Value, stamp *structpb.Value) {
	key, r := keyOf(values), make(row, len(q.columns))
	copy(r, q.remove(key))
	for i, v := range values {
		if v.GetStringValue() == "spanner.commit_timestamp()" {
			v = stamp
		}
		r[q.places[columns[i]]] = v
	}
	q.rows[key] = r
	q.byState.ReplaceOrInsert(q.entryOf(r))
}

func (q *Queue) remove(key rowKey) row {
	r := q.rows[key]
	if r != nil {
		delete(q.rows, key)
		q.byState.Delete(q.entryOf(r))
	}
	return r
}
