package soak

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/event"
)

// change is one change to one account, as a writer made it or a reader saw it.
type change struct {
	Row    int64
	Op     event.Op
	At     time.Time
	Digest string // of the row's values; empty for a delete
	ID     string // the event's
}

func (c change) String() string {
	return fmt.Sprintf("%s of row %d at %s (%s)", c.Op, c.Row, c.At.Format(time.RFC3339Nano), c.Digest)
}

// digest takes values as structpb's AsInterface gives them.
func digest(note, amount, scan any) string {
	return fmt.Sprintf("%.8x", sha256.Sum256(fmt.Appendf(nil, "%#v %#v %#v", note, amount, scan)))
}

// account is the part of a row that a writer makes up.
type account struct {
	note   spanner.NullString
	amount float64
	scan   []byte
}

func (a account) digest() string {
	var note any
	if a.note.Valid {
		note = a.note.StringVal
	}
	return digest(note, a.amount, base64.StdEncoding.EncodeToString(a.scan))
}

// observe returns the change that an event tells of.
func observe(schema *avro.Schema, e event.Event) (change, error) {
	row, err := schema.Decode(e.Format, e.Data)
	if err != nil {
		return change{}, err
	}
	if slices.ContainsFunc(schema.Columns(), func(c avro.Column) bool { return c.Name == secret }) {
		return change{}, errors.New("leaked: an event has the excluded column")
	}
	c := change{Op: e.Op, At: e.CommitTime, ID: e.ID}
	if e.Op != event.Delete {
		c.Digest = digest(row[2].AsInterface(), row[3].AsInterface(), row[4].AsInterface())
	}
	_, err = fmt.Sscan(row[0].GetStringValue(), &c.Row)
	return c, err
}

// A book is a list of changes in Spanner. The writers keep the ledger, and each
// handler a book named after its source. Keys are random, so that a change that
// is written twice shows twice.
const ledger = "ledger"

// note adds a change to a book. Place orders those of one commit.
func note(book string, place int, c change) *spanner.Mutation {
	entry, _ := json.Marshal(c) // it holds only strings, a number and a time
	return spanner.Insert("books", []string{"book", "id", "place", "entry", "written"},
		[]any{book, rand.Text(), place, string(entry), spanner.CommitTimestamp})
}

// readBook returns a book in the order written. A change with no time gets that
// of its own commit.
func readBook(ctx context.Context, db *spanner.Client, book string) ([]change, error) {
	type line struct {
		change
		written time.Time
		place   int64
	}
	var lines []line
	err := db.Single().Read(ctx, "books", spanner.Key{book}.AsPrefix(), []string{"entry", "written", "place"}).Do(func(r *spanner.Row) error {
		var l line
		var entry string
		if err := r.Columns(&entry, &l.written, &l.place); err != nil {
			return err
		}
		err := json.Unmarshal([]byte(entry), &l.change)
		if l.At.IsZero() {
			l.At = l.written
		}
		lines = append(lines, l)
		return err
	})
	slices.SortFunc(lines, func(a, b line) int {
		if order := a.written.Compare(b.written); order != 0 {
			return order
		}
		return int(a.place - b.place)
	})
	changes := make([]change, len(lines))
	for i, l := range lines {
		changes[i] = l.change
	}
	return changes, err
}
