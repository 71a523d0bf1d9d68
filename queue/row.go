package queue

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/types/known/structpb"
)

// A message is in one of these states. The state leads the index that
// receivers read, so messages that are not due cost them nothing.
const (
	ready   = "ready"   // due since changed_at, a commit time, so no host's clock matters
	waiting = "waiting" // due at due_at
	claimed = "claimed" // held by the receiver that knows its claim; due again at due_at
	parked  = "parked"  // due, but behind another message of its group
	dead    = "dead"    // due_at repeats sent_at, which lists dead letters in the order sent
)

// A row in one of these states is no message. They sort before all others, so the read that
// finds due messages finds these first, at no extra call. The first release never looks at them.
const (
	controlling = "_control"  // the queue's one row of controls
	scheduled   = "_cron"     // a schedule, due at due_at
	incoming    = "_incoming" // sent by SQL, which cannot work out a message's primary key
	taken       = "_taken"    // what is left of an acknowledged message that keeps its key until due_at
)

func (r *row) isMessage() bool { return r != nil && !strings.HasPrefix(r.state, "_") }

// misplaced reports whether r looks like a message, and is not where a read by its key would find it. Only a row that was written by hand can be.
func (r *row) misplaced() bool { return r.isMessage() && r.hash != keyHash(r.key) }

// shards is how many places of the state index take writes at one time. It is
// part of the stored format.
const shards = 16

// untimed is the due_at of ready and parked messages. As it is the same for
// all, the index orders them by changed_at.
var untimed = time.Unix(0, 0).UTC()

// maxBatch is the most messages that one of the queue's transactions takes on.
// With index entries, none costs over 40 of the 80,000 cells in a commit, and
// each may wake one other.
const maxBatch = 1000

// row is a message as stored. Each read fills in only the columns it names.
type row struct {
	key, state, groupID, group, lastError string
	shard, seq, size, attempts, claim     int64
	sentAt, dueAt, changedAt              time.Time
	isHead                                bool
	payload                               []byte
	attributes                            string
	hash                                  int64
	worker, errors                        string
}

// The sets of columns that are read.
var (
	stateIndexColumns = []string{"key_hash", "message_key", "state", "shard", "due_at", "changed_at", "seq", "sent_at", "size", "group_id", "is_head", "attempts"}
	groupIndexColumns = []string{"message_key", "group_id", "sent_at", "seq", "size"}
	// fenceColumns leaves out due_at, so that a transaction which has checked
	// its claim holds no lock that renewing the lease needs.
	fenceColumns   = []string{"message_key", "state", "sent_at", "claim"}
	controlColumns = []string{"message_key", "state", "sent_at", "seq", "due_at", "group_id", "is_head", "attempts"}
	messageColumns = append([]string{"payload", "attributes", "group_key", "size", "last_error", formatColumn}, controlColumns...)
)

func (r *row) field(column string) any {
	switch column {
	case "message_key":
		return &r.key
	case "state":
		return &r.state
	case "group_id":
		return &r.groupID
	case "group_key":
		return &r.group
	case "last_error":
		return &r.lastError
	case "shard":
		return &r.shard
	case "seq":
		return &r.seq
	case "size":
		return &r.size
	case "attempts":
		return &r.attempts
	case "claim":
		return &r.claim
	case "sent_at":
		return &r.sentAt
	case "due_at":
		return &r.dueAt
	case "changed_at", "last_claim_at":
		return &r.changedAt
	case "is_head":
		return &r.isHead
	case "key_hash":
		return &r.hash
	case "worker":
		return &r.worker
	case "errors":
		return &r.errors
	case "payload":
		return &r.payload
	case "attributes":
		return &r.attributes
	}
	return nil
}

// decodeRow reads NULL as the zero value.
func decodeRow(src *spanner.Row, columns []string) (*row, error) {
	r := new(row)
	for i, column := range columns {
		dst := r.field(column)
		if _, null := src.ColumnValue(i).GetKind().(*structpb.Value_NullValue); null || dst == nil {
			continue
		}
		if err := src.Column(i, dst); err != nil {
			return nil, err
		}
	}
	return r, nil
}

// is reports whether r is still the pending message that was seen earlier. The
// key alone does not tell, since it is free again once a message has left.
func (r *row) is(seen *row) bool {
	return r != nil && r.key == seen.key && r.sentAt.Equal(seen.sentAt) && r.state != dead
}

// timed reports whether due_at says when r is due.
func (r *row) timed() bool { return r.state == waiting || r.state == claimed }

func (r *row) due(now time.Time) bool { return r.state != dead && (!r.timed() || !r.dueAt.After(now)) }

func (r *row) dueSince() time.Time {
	if r.timed() {
		return r.dueAt
	}
	return r.changedAt
}

// sendOrder is the order of a group, and of the group index.
func sendOrder(a, b *row) int {
	return cmp.Or(a.sentAt.Compare(b.sentAt), cmp.Compare(a.seq, b.seq))
}

func (r *row) envelope() (Envelope, error) {
	e := Envelope{Key: r.key, Payload: r.payload, Group: r.group, SentAt: r.sentAt}
	if r.attributes != "" && json.Unmarshal([]byte(r.attributes), &e.Attributes) != nil {
		return e, fmt.Errorf("the attributes of message %q are not a JSON object of strings", r.key)
	}
	e.Kind = e.Attributes[attrKind]
	return e, nil
}

func keyHash(key string) int64 {
	sum := sha256.Sum256([]byte(key))
	return int64(binary.BigEndian.Uint64(sum[:]))
}

func groupID(group string) string {
	sum := sha256.Sum256([]byte(group))
	return hex.EncodeToString(sum[:16])
}

func primaryKey(key string) spanner.Key { return spanner.Key{keyHash(key), key} }

// reader is a transaction of either kind.
type reader interface {
	ReadWithOptions(ctx context.Context, table string, keys spanner.KeySet, columns []string, opts *spanner.ReadOptions) *spanner.RowIterator
}

// read returns rows in the order of the table or index. The queue reads by key
// and not by SQL, so one path serves both dialects and no plan can go wrong.
func (t table) read(ctx context.Context, tx reader, keys spanner.KeySet, columns []string, opts spanner.ReadOptions) (rows []*row, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	opts.RequestTag = cmp.Or(opts.RequestTag, "spez-queue-read")
	err = tx.ReadWithOptions(ctx, t.name, keys, columns, &opts).Do(func(src *spanner.Row) error {
		r, err := decodeRow(src, columns)
		rows = append(rows, r)
		return err
	})
	return rows, err
}

// get returns the current version of each wanted row that exists, by key.
func (t table) get(ctx context.Context, tx reader, wanted []*row, columns []string, opts spanner.ReadOptions) (map[string]*row, error) {
	if len(wanted) == 0 {
		return nil, nil
	}
	keys := make([]spanner.Key, len(wanted))
	for i, r := range wanted {
		keys[i] = primaryKey(r.key)
	}
	rows, err := t.read(ctx, tx, spanner.KeySetFromKeys(keys...), columns, opts)
	if err != nil {
		return nil, err
	}
	byKey := make(map[string]*row, len(rows))
	for _, r := range rows {
		byKey[r.key] = r
	}
	return byKey, nil
}

// cells are values by column name.
type cells = map[string]any

func (t table) update(key string, c cells) *spanner.Mutation {
	c["key_hash"], c["message_key"] = keyHash(key), key
	return spanner.UpdateMap(t.name, c)
}

// move puts a message into a state, and voids any claim that c does not set.
func (t table) move(key, state string, dueAt time.Time, c cells) *spanner.Mutation {
	c["state"], c["due_at"], c["changed_at"] = state, dueAt, spanner.CommitTimestamp
	if state != claimed {
		c["claim"] = nil
	}
	return t.update(key, c)
}

func (t table) remove(key string) *spanner.Mutation { return spanner.Delete(t.name, primaryKey(key)) }

// rowsWithKeys returns rows of which only the keys are known, without repeats.
func rowsWithKeys(keys []string) []*row {
	var rows []*row
	seen := make(map[string]bool, len(keys))
	for _, key := range keys {
		// The empty key belongs to markClaim, and a longer one to no message.
		if key != "" && utf8.RuneCountInString(key) <= maxKeyBytes && !seen[key] {
			seen[key] = true
			rows = append(rows, &row{key: key})
		}
	}
	return rows
}
