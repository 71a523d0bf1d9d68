package bigquerysink

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/api/bigquery/v2"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/copysink"
)

const (
	// recheck is how long a look at a table and its subscription holds.
	recheck = time.Minute
	// format is the version of a [note]. The first format had none, and none of Spez's own columns.
	format = 2
	// noteMark comes before the note in a table's description, of which the rest is the user's.
	noteMark = "Kept by Spez, which needs what follows: "
)

// note is what a table's description holds, and so what is lost or restored with the table.
type note struct {
	Format int `json:"format"`
	// Created is the table's creation time. A table that is restored or cloned has another.
	Created int64 `json:"created"`
	// Stamps are those of the subscriptions that have carried its rows.
	Stamps stamps `json:"stamps"`
	// Rows is BigQuery's count of its rows when the note was written. A truncation leaves no other trace.
	Rows uint64 `json:"rows,omitempty"`
	copysink.Record
}

// noteOf returns a table's note, or the zero one.
func noteOf(names Names, t *bigquery.Table) (n note, err error) {
	_, text, _ := strings.Cut(t.Description, noteMark)
	if json.NewDecoder(strings.NewReader(text)).Decode(&n) != nil {
		return note{}, nil
	} else if n.Format > format {
		return n, failure.Refuse("table %s has format %d, and this release knows %d: upgrade Spez", names.Table,
			n.Format, format)
	}
	return n, nil
}

// describe returns a table's description with another record in it.
func describe(t *bigquery.Table, made stamps, r copysink.Record) string {
	theirs, _, _ := strings.Cut(t.Description, noteMark)
	n := note{Format: format, Created: t.CreationTime, Stamps: made, Rows: t.NumRows, Record: r}
	text, _ := json.Marshal(n) // it has only texts, numbers and times
	return strings.TrimSpace(strings.TrimSpace(theirs) + "\n\n" + noteMark + string(text))
}

// look is a table as it was seen, with a subscription that worked.
type look struct {
	names Names
	found *bigquery.Table
	made  stamps
	note  note
	seen  time.Time
	// drained is set once its dead letters have been asked for, and there were none.
	drained atomic.Bool
	tables  sync.Map // the *table for each schema, by its name
}

// damage says why the table's note no longer vouches for its rows, if it does not.
func (l *look) damage() string {
	switch {
	case l.note.Format == 0:
		return ""
	case l.note.Created != l.found.CreationTime:
		return "its copy was restored or replaced"
	case l.note.Stamps != l.made:
		return "a subscription of its copy was made again, without what the old one held"
	case 2*l.found.NumRows < l.note.Rows:
		return "its copy has lost most of its rows, and may have been truncated"
	}
	return ""
}

// outgrown reports whether the note's count is due again. BigQuery limits patches, so that is once for each doubling.
func (l *look) outgrown() bool { return l.found.NumRows > 2*l.note.Rows }

func (s *Sink) recent(ctx context.Context, source string) (*look, error) {
	if known, ok := s.looks.Load(source); ok && time.Since(known.(*look).seen) < recheck {
		return known.(*look), nil
	}
	return s.look(ctx, source)
}

func (s *Sink) get(ctx context.Context, source string) (*bigquery.Table, error) {
	return s.cfg.BigQuery.Tables.Get(s.cfg.Project, s.cfg.Dataset, tableID(source)).Context(ctx).Do()
}

func (s *Sink) look(ctx context.Context, source string) (_ *look, err error) {
	s.looks.Delete(source)
	l := &look{names: s.Names(source), seen: time.Now()}
	if l.found, err = s.get(ctx, source); err != nil {
		return nil, explain(l.names, err)
	}
	if l.note, err = noteOf(l.names, l.found); err != nil {
		return nil, err
	} else if findField(l.found, idColumn) == nil || findField(l.found, exactColumn) == nil {
		return nil, failure.Refuse("table %s lacks Spez's own columns: run `spez setup`, which adds them and keeps its "+
			"rows", l.names.Table)
	}
	if l.made, err = s.checkSubscriptions(ctx, l.names); err != nil {
		return nil, err
	}
	s.looks.Store(source, l)
	return l, nil
}

// takes reports whether the table is its feed's, and has a shape that is no older than a batch.
func (l *look) takes(b poller.Batch) bool {
	older := !b.Events[len(b.Events)-1].CommitTime.After(l.note.Checked)
	return l.note.Feed == b.Feed && (older || !slices.ContainsFunc(b.Schema.Columns(), l.lacks))
}

func (l *look) lacks(c avro.Column) bool { return !slices.Contains(l.note.Columns, copysink.Tag(c)) }

// table returns how to write rows of a schema, less the columns that the table no longer gets.
// It returns nil if one of those is in the key.
func (l *look) table(schema *avro.Schema) (*table, error) {
	if known, ok := l.tables.Load(schema.Name()); ok {
		return known.(*table), nil
	}
	t, err := newTable(schema)
	if err != nil || slices.ContainsFunc(t.columns, func(c *column) bool { return c.Key && l.lacks(c.Column) }) {
		return nil, err
	}
	t.columns = slices.DeleteFunc(t.columns, func(c *column) bool { return l.lacks(c.Column) })
	if err := t.fit(l.names.Table, l.found, true); err != nil {
		return nil, err
	}
	for _, f := range t.fields() {
		if findField(l.found, f.Name) == nil {
			return nil, failure.Refuse("table %s has lost its column %s: add it again, and run `spez resync`",
				l.names.Table, f.Name)
		}
	}
	l.tables.Store(schema.Name(), t)
	return t, nil
}

// CheckSchema returns an error, with its fix, unless a table's copy can take its rows and its subscription works.
func (s *Sink) CheckSchema(ctx context.Context, schema *avro.Schema) error {
	t, err := newTable(schema)
	if err != nil {
		return err
	}
	l, err := s.look(ctx, schema.Table())
	if err != nil {
		return err
	}
	return t.fit(l.names.Table, l.found, l.note.Format != 0)
}
