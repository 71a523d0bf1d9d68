package store

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"fmt"
	mathrand "math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/queue/internal/claim"
)

const (
	// MaxKeyBytes bounds a key and a group.
	MaxKeyBytes = 1 << 10
	// shards is how many places of the state index take writes at one time. It is part of the format.
	shards     = 16
	keptErrors = 5
)

// The attributes that the queue itself sets.
const (
	AttrKind      = "spez_kind"
	AttrUniqueFor = "spez_unique_for"
	AttrTenant    = "spez_tenant"
)

// Row is a message or a schedule as stored. Each read fills in only the columns that it names.
type Row struct {
	claim.Entry
	Payload                  []byte
	Group, Tenant, LastError string
	Claim                    int64
	attributes               string // a JSON object
	worker, errorList        string
	Timing

	// Progress is the handler's last report. Result and Outcome are those of a finished job.
	Progress string
	Result   []byte
	Outcome  Outcome
	// Dying says that its attempts are over, and that its kind's hook has yet to succeed.
	Dying bool
	// IsRun says that it is a workflow's run, and so has steps.
	IsRun bool
	// FirstSentAt is zero unless it has been redriven.
	FirstSentAt time.Time
}

// The sets of columns that are read.
var (
	stateIndexColumns = strings.Fields(
		"key_hash message_key state shard due_at changed_at seq sent_at size group_id is_head attempts")
	groupIndexColumns = strings.Fields("message_key group_id sent_at seq size")
	// fenceColumns leaves out due_at, so that a transaction which has checked its claim holds no lock that a
	// renewal needs.
	fenceColumns  = strings.Fields("message_key state sent_at claim is_head group_version")
	leaseColumns  = slices.Concat(fenceColumns, []string{"due_at"})
	statusColumns = strings.Fields(
		"message_key state sent_at seq due_at group_key group_id is_head group_version attempts claim tenant " +
			formatColumn)
	// endColumns is what must be known of a message in order to end it.
	endColumns     = slices.Concat(statusColumns, strings.Fields("changed_at attributes size first_sent_at is_run"))
	messageColumns = slices.Concat(endColumns,
		strings.Fields("key_hash shard payload last_error errors worker progress dying"))
)

// fields has a pointer into a row for each column that is decoded.
var fields = map[string]func(*Row) any{
	"key_hash":      func(r *Row) any { return &r.Hash },
	"message_key":   func(r *Row) any { return &r.Key },
	"payload":       func(r *Row) any { return &r.Payload },
	"attributes":    func(r *Row) any { return &r.attributes },
	"size":          func(r *Row) any { return &r.Size },
	"sent_at":       func(r *Row) any { return &r.SentAt },
	"seq":           func(r *Row) any { return &r.Seq },
	"group_key":     func(r *Row) any { return &r.Group },
	"group_id":      func(r *Row) any { return &r.GroupID },
	"is_head":       func(r *Row) any { return &r.IsHead },
	"state":         func(r *Row) any { return (*string)(&r.State) },
	"shard":         func(r *Row) any { return &r.Shard },
	"due_at":        func(r *Row) any { return &r.DueAt },
	"changed_at":    func(r *Row) any { return &r.ChangedAt },
	"last_claim_at": func(r *Row) any { return &r.ChangedAt },
	"attempts":      func(r *Row) any { return &r.Attempts },
	"claim":         func(r *Row) any { return &r.Claim },
	"last_error":    func(r *Row) any { return &r.LastError },
	"worker":        func(r *Row) any { return &r.worker },
	"errors":        func(r *Row) any { return &r.errorList },
	"cron":          func(r *Row) any { return &r.Cron },
	"time_zone":     func(r *Row) any { return &r.TimeZone },
	"missed":        func(r *Row) any { return &r.Missed },
	"fired_at":      func(r *Row) any { return &r.FiredAt },
	"superseded":    func(r *Row) any { return &r.Superseded },
	"tenant":        func(r *Row) any { return &r.Tenant },
	"progress":      func(r *Row) any { return &r.Progress },
	"is_run":        func(r *Row) any { return &r.IsRun },
	"dying":         func(r *Row) any { return &r.Dying },
	"first_sent_at": func(r *Row) any { return &r.FirstSentAt },
	"result":        func(r *Row) any { return &r.Result },
	"outcome":       func(r *Row) any { return (*string)(&r.Outcome) },
	"next_tick":     func(r *Row) any { return &r.NextTick },
}

// decode reads NULL as the zero value.
func decode(src *spanner.Row) (*Row, error) {
	r := new(Row)
	for i := range src.Size() {
		value, field := src.ColumnValue(i), fields[src.ColumnName(i)]
		if _, null := value.GetKind().(*structpb.Value_NullValue); null || field == nil {
			continue
		}
		// The client's own conversion would take a tenth of a receiver's time.
		var err error
		switch to := field(r).(type) {
		case *string:
			*to = value.GetStringValue()
		case *int64:
			*to, err = strconv.ParseInt(value.GetStringValue(), 10, 64)
		case *time.Time:
			*to, err = time.Parse(time.RFC3339Nano, value.GetStringValue())
		default:
			err = src.Column(i, to)
		}
		if err != nil {
			return r, err
		}
	}
	return r, nil
}

// A transaction is built by one process, so a counter for each process orders a commit's messages over any number of
// calls. Its random start keeps the numbers of two processes apart where their commits share a timestamp.
var (
	seqStart = mathrand.Int64N(1 << 62)
	seqUsed  atomic.Int64
)

func nextSeq() int64 { return seqStart + seqUsed.Add(1) }

// NewRow returns a message to insert, which is due at once if dueAt is zero. An empty key becomes a random one.
func NewRow(key, group string, payload []byte, attributes string, dueAt time.Time) *Row {
	if key == "" {
		key = strings.ToLower(rand.Text())
	}
	r := &Row{Group: group, Payload: payload, attributes: attributes}
	r.Entry = claim.Entry{Key: key, GroupID: groupID(group), Seq: nextSeq(), State: claim.Ready, DueAt: claim.Untimed}
	r.Size = int64(len(key) + len(group) + len(payload) + len(attributes))
	if strings.Contains(attributes, AttrTenant) {
		all, _ := r.Attributes() // if they are unreadable, it is a dead letter
		r.Tenant = laneText(all[AttrTenant])
	}
	if !dueAt.IsZero() {
		r.State, r.DueAt = claim.Waiting, dueAt
	} else if r.Tenant != "" {
		r.State = claim.InLane
	}
	return r
}

// Is is [claim.Entry.Is] for a row that may be missing.
func (r *Row) Is(seen *claim.Entry) bool { return r != nil && r.Entry.Is(seen) }

// Attributes decodes the attributes. Only those of a row from SQL can fail.
func (r *Row) Attributes() (all map[string]string, err error) {
	if r.attributes != "" && json.Unmarshal([]byte(r.attributes), &all) != nil {
		return nil, fmt.Errorf("the attributes of message %q are not a JSON object of strings", r.Key)
	}
	return all, nil
}

// Worker returns the name of the receiver that holds the message, or that finished it. The column
// ties the name to a claim, so that it need not be cleared.
func (r *Row) Worker() string {
	if name, current := strings.CutPrefix(r.worker, fmt.Sprint(r.Claim, " ")); current {
		return name
	}
	return ""
}

// Failure is a failed attempt.
type Failure struct {
	Attempt int       `json:"attempt"`
	Time    time.Time `json:"time,omitzero"`
	Error   string    `json:"error"`
}

// Failures returns the last few failed attempts, oldest first.
func (r *Row) Failures() (all []Failure) {
	_ = json.Unmarshal([]byte(r.errorList), &all) // it is empty until the first
	if r.LastError != "" && (all == nil || all[len(all)-1].Error != r.LastError) {
		all = append(all, Failure{Error: r.LastError})
	}
	return all
}

// failed returns the cells that record the failure of the message's present attempt.
func (r *Row) failed(reason string, at time.Time) cells {
	all := append(r.Failures(), Failure{int(r.Attempts), at.UTC(), reason})
	text, _ := json.Marshal(all[max(0, len(all)-keptErrors):]) // strings, numbers and times
	return cells{"last_error": reason, "errors": string(text)}
}

// misplaced reports whether e looks like a message, and is not where a read by its key would find it.
// Only a row that was written by hand can be.
func misplaced(e *claim.Entry) bool { return e.State.IsMessage() && e.Hash != keyHash(e.Key) }

func keyHash(key string) int64 {
	sum := sha256.Sum256([]byte(key))
	return int64(binary.BigEndian.Uint64(sum[:]))
}

func primaryKey(key string) spanner.Key { return spanner.Key{keyHash(key), key} }

func groupID(group string) string {
	if group == "" {
		return ""
	}
	sum := sha256.Sum256([]byte(group))
	return hex.EncodeToString(sum[:16])
}

// Entries returns the index entries of rows.
func Entries(rows []*Row) []*claim.Entry {
	entries := make([]*claim.Entry, len(rows))
	for i, r := range rows {
		entries[i] = &r.Entry
	}
	return entries
}

// Keyed returns entries of which only the keys are known. It drops repeats, and keys that no message can have.
func Keyed(keys ...string) (entries []*claim.Entry) {
	seen := make(map[string]bool, len(keys))
	for _, key := range keys {
		if key != "" && utf8.RuneCountInString(key) <= MaxKeyBytes && !seen[key] {
			seen[key] = true
			entries = append(entries, &claim.Entry{Key: key})
		}
	}
	return entries
}
