// Package copysink is what a sink implements to keep a copy: a destination that holds the present
// rows of some tables, and not their events.
//
// The sink remembers a [Record] for each table, and does as it is told. The poller decides when a
// table needs a resync, which is a snapshot followed by a sweep of the rows that are older than it.
package copysink

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"time"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
	"github.com/spez/spez/internal/nearest"
)

// ErrStale is returned by a [Keeper] whose copy is no longer as the given [Status] says.
// It has then changed nothing.
var ErrStale = errors.New("the copy has changed since it was inspected")

// Keeper looks after a copy, while its sink's Send takes the rows. Every replica of a feed calls
// it, so calls may overlap. A feed is named as in a batch: NAME@SOURCE.
type Keeper interface {
	// Name identifies the copy, and holds no secret. Tables whose keepers have one name advance together.
	Name() string
	// Inspect says what the copy knows of some tables. It changes nothing,
	// but may record damage that would otherwise leave no trace.
	Inspect(ctx context.Context, feed string, tables []string) (Status, error)
	// Prepare stores the tables' records, and gives the tables their shapes. It ends [Status.Restored].
	Prepare(ctx context.Context, feed string, seen Status, tables []Table) error
	// Advance takes a step, or the first part of a large one.
	Advance(ctx context.Context, feed string, seen Status, step Step) error
}

// Record is what a copy remembers of a table. It lives in the copy, so that it is lost or restored with the rows.
type Record struct {
	// Feed owns the table. It is empty in a table that an earlier format's migration vouches for.
	Feed string `json:"feed,omitempty"`
	// Settings is a digest of the settings that chose its rows and values. It is empty while nobody vouches for them.
	Settings string `json:"settings,omitempty"`
	// Columns has the [Tag] of each column, as the source had them at Checked.
	Columns []string  `json:"columns,omitempty"`
	Checked time.Time `json:"checked,omitzero"`
	// Since is when the table's last resync began, or the time after which one must.
	Since time.Time `json:"since,omitzero"`
	// Filled is set by the sweep that ends that resync. Until then Reason says why it is needed.
	Filled bool   `json:"filled,omitempty"`
	Reason string `json:"reason,omitempty"`
}

// Status is what a copy says of itself at one moment.
type Status struct {
	// Version is the keeper's own, and tells it whether the copy has changed since.
	Version string
	// Place, if set, is where the copy lies by its server's own word. Keepers of two names must not have the same.
	Place string
	// Owner is the feed whose progress the copy keeps under this feed's NAME, if any.
	Owner string
	// Records has those of the tables that have one.
	Records map[string]Record
	// Damage says what has happened to a table behind the feed's back, as in "it was emptied".
	Damage map[string]string
	// Outdated asks for a table's record to be stored again, to renew what the keeper keeps beside it to find damage.
	Outdated map[string]bool

	// Stages is set if the copy needs every [Step], to apply changes or only to note Through: how far it has got.
	Stages  bool
	Through time.Time
	// Restored is set if the copy may have lost what it was sent after Through.
	Restored bool
	// DropsColumns is set if Prepare removes a column's values. Otherwise that takes a resync.
	DropsColumns bool

	// Refused are some of the rows that the copy took, and then could not store.
	Refused []Refusal
	// Rejected is the count of rejected rows that the copy shows to its readers.
	Rejected int
}

// Table is a table's new record.
type Table struct {
	Name   string
	Record Record
	// Schema is its new shape, or nil if that stays.
	Schema *avro.Schema
	// Withheld names the source's columns that are not sent as they are, and that an earlier format may have kept.
	Withheld []string
}

// Step tells a copy how far it is complete.
type Step struct {
	// Tables are the feed's tables in this copy.
	Tables []string
	// Through is a whole microsecond. The sink has confirmed every change up to it.
	Through time.Time
	// Whole forbids taking a first part, since the staged documents are the source's only as of Through.
	Whole bool
	// Sweep are the tables whose snapshot is confirmed too. The keeper removes their rows
	// that are older than [Record.Since], and sets [Record.Filled].
	Sweep []string
	// Recorded are refusals that the feed now has on record. Rejected counts all that it has for the tables.
	Recorded []Refusal
	Rejected int
}

// Refusal is a change that a copy could not store after all.
type Refusal struct {
	// Table, ID and Key are as in the change's batch.
	Table, ID string
	Key       []byte
	// Reason is shown only where keys are, and is never logged.
	Reason string
	// Receipt is the keeper's own.
	Receipt string
}

// Held is the error of a copy that stays where it is, and is right there, until something outside Spez changes.
type Held struct {
	// What and Fix are shown on pages that need no login, and so have no row data.
	What, Fix string
	// Row is the key of the row at fault, if one is known.
	Row string
	// Passing is set if the cause is likely to end by itself, as another's transaction does.
	Passing bool
}

func (h *Held) Error() string {
	if h.Row == "" {
		return h.What + ": " + h.Fix
	}
	return fmt.Sprintf("%s, at row %s: %s", h.What, h.Row, h.Fix)
}

// Tag names a column by what its values mean. It changes with the column's name, its type or its
// hashing, and not with its length or whether it may be NULL. Tags are stored, so they can never change.
func Tag(c avro.Column) string {
	base, array := c.Base()
	sum := sha256.Sum256(fmt.Appendf(nil, "%s\x00%s\x00%t\x00%t", c.Name, base, array, c.Key))
	return base64.RawURLEncoding.EncodeToString(sum[:6])
}

// Tags returns the [Tag] of each column.
func Tags(columns []avro.Column) []string {
	tags := make([]string, len(columns))
	for i, c := range columns {
		tags[i] = Tag(c)
	}
	return tags
}

// RowIDLength is how much of an event's ID names its row. The rest is its version, which sorts in commit order.
const RowIDLength = 20

// A version begins with the commit time and the change's place in its transaction, in base 32.
const (
	secondDigits  = 8
	timeDigits    = secondDigits + 6
	placeDigits   = 2
	yearOneToUnix = 62135596800
)

// Mark returns a text that sorts after the version of every change before a time, and before all others.
func Mark(t time.Time) string {
	return event.NewID(event.Change{CommitTime: t})[RowIDLength:][:timeDigits]
}

// TimeOf returns the time in a version or a [Mark], or zero for any other text.
func TimeOf(version string) time.Time {
	if len(version) < timeDigits {
		return time.Time{}
	}
	seconds, err1 := strconv.ParseInt(version[:secondDigits], 32, 64)
	nanos, err2 := strconv.ParseInt(version[secondDigits:timeDigits], 32, 64)
	if err1 != nil || err2 != nil {
		return time.Time{}
	}
	return time.Unix(seconds-yearOneToUnix, nanos).UTC()
}

// Number returns a version as one number, for a copy that compares those. It is the commit time in nanoseconds,
// whose last three digits Spanner leaves free for the change's place. A snapshot's row has the last of them.
func Number(version string) int64 {
	if len(version) < timeDigits+placeDigits {
		return 0
	}
	place, _ := strconv.ParseInt(version[timeDigits:][:placeDigits], 32, 64)
	return TimeOf(version).UnixNano() + min(place, int64(time.Microsecond-1))
}

var notInNames = regexp.MustCompile(`\W`)

// Stream returns the change stream that a feed with a copy reads unless it names another: spez_ and the feed's name.
func Stream(feed string) string {
	const maxNameLength = 128
	name := "spez_" + notInNames.ReplaceAllString(feed, "_")
	if name == "spez_"+feed && len(name) <= maxNameLength {
		return name
	}
	return nearest.Name(feed, name, maxNameLength)
}
