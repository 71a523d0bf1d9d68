// Package document reads whole documents as of one time, and finds those that a changed row is in.
// It reads only by key and by index, so it depends on no query plan. It knows nothing of positions.
package document

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/event"
	"github.com/spez/spez/poller/internal/reading"
	"github.com/spez/spez/poller/internal/tableplan"
)

const (
	// maxBytes bounds a document, and all that is read for those of one batch.
	// A value counts for its text and valueBytes more.
	maxBytes   = 10 << 20
	valueBytes = 32

	// BatchRows is the most documents that share their reads, and batchBytes the most bytes of their roots.
	BatchRows  = 1000
	batchBytes = 1 << 20
)

var errTooLarge = fmt.Errorf("the document is over %d MiB: embed fewer rows or columns", maxBytes>>20)

// Document is a row of the root table, with what it embeds.
type Document struct {
	Row []*structpb.Value
	// Embedded has a value for each embed. It is nil if the row does not pass the filter, or there is a Refusal.
	Embedded []*structpb.Value
	Refusal  error
}

// Change returns what [tableplan.Layout.Encode] needs besides the row.
func (d Document) Change(op event.Op, at time.Time) tableplan.Change {
	return tableplan.Change{Op: op, Time: at, Embedded: d.Embedded, Refusal: d.Refusal}
}

// Reader reads one table's documents as they were at a time.
type Reader struct {
	Plan *tableplan.Plan
	At   time.Time
}

// InRange yields the documents after one key and up to another, in key order. Either may be nil.
func (r Reader) InRange(ctx context.Context, after, last []byte) iter.Seq2[Document, error] {
	return r.Read(ctx, r.request().InRange(r.Plan, after, last))
}

// AtKeys yields those of the documents with these keys that exist.
func (r Reader) AtKeys(ctx context.Context, keys []Tuple) iter.Seq2[Document, error] {
	return r.Read(ctx, r.request().Read(r.Plan.Info.Name, keySet(keys), r.Plan.Columns, spanner.ReadOptions{}))
}

// Read yields the document of each row of a read, which gives the plan's columns, or an error that ends them.
func (r Reader) Read(ctx context.Context, open reading.Opener) iter.Seq2[Document, error] {
	return func(yield func(Document, error) bool) {
		b := batcher{Reader: r, size: BatchRows}
		bytes := 0
		for row, err := range r.rows(ctx, open) {
			if err != nil {
				yield(Document{}, err)
				return
			}
			b.waiting, bytes = append(b.waiting, Document{Row: row}), bytes+sizeOf(row)
			if len(b.waiting) < b.size && bytes < batchBytes {
				continue
			}
			if bytes = 0; !b.flush(ctx, yield) {
				return
			}
		}
		b.flush(ctx, yield)
	}
}

// Complete gives a change what its row embeds. For a table that embeds nothing, and a delete, it does nothing.
func Complete(ctx context.Context, p *tableplan.Plan, row []*structpb.Value, c *tableplan.Change) error {
	if p.Embeds == nil || c.Op == event.Delete {
		return nil
	}
	docs := []Document{{Row: row}}
	_, err := Reader{Plan: p, At: c.Time}.complete(ctx, docs)
	if c.Embedded, c.Refusal = docs[0].Embedded, docs[0].Refusal; errors.Is(err, errTooLarge) {
		c.Refusal, err = err, nil
	}
	return err
}

// batcher completes as many documents at once as fit in memory.
type batcher struct {
	Reader
	size    int
	waiting []Document
}

// flush completes and yields the documents that wait, and reports whether more are wanted.
func (b *batcher) flush(ctx context.Context, yield func(Document, error) bool) bool {
	for len(b.waiting) > 0 {
		docs := b.waiting[:min(b.size, len(b.waiting))]
		bytes, err := b.complete(ctx, docs)
		switch {
		case errors.Is(err, errTooLarge) && len(docs) > 1:
			b.size = max(len(docs)/4, 1)
			continue
		case errors.Is(err, errTooLarge):
			docs[0].Refusal = err
		case err != nil:
			yield(Document{}, err)
			return false
		case bytes < maxBytes/4:
			b.size = min(2*b.size, BatchRows)
		}
		for _, doc := range docs {
			if !yield(doc, nil) {
				return false
			}
		}
		clear(docs)
		b.waiting = b.waiting[len(docs):]
	}
	return true
}

// complete gives some documents their embedded rows, and returns how many bytes it read.
// It gives up with errTooLarge as soon as those are too many.
func (r Reader) complete(ctx context.Context, docs []Document) (bytes int, err error) {
	var roots []*part
	var places []int
	for i, doc := range docs {
		if matches, err := r.Plan.Matches(doc.Row); err != nil { // it is rejected, and must not count as gone
			docs[i].Refusal = err
		} else if matches {
			roots, places = append(roots, &part{row: doc.Row, bytes: sizeOf(doc.Row)}), append(places, i)
		}
	}
	a := assembly{Reader: r}
	if err := a.embed(ctx, r.Plan, roots); err != nil {
		return a.bytes, err
	}
	for n, root := range roots {
		doc := &docs[places[n]]
		if doc.Refusal = root.refusal; root.bytes > maxBytes {
			doc.Refusal = errTooLarge
		}
		if doc.Refusal == nil {
			doc.Embedded = root.embedded
		}
	}
	return a.bytes, nil
}

// part is a row of a document. One that several documents embed is shared.
type part struct {
	row, embedded []*structpb.Value
	// bytes counts the row and all that it embeds, each time that it does.
	bytes   int
	refusal error
}

// assembly is the reads for one batch.
type assembly struct {
	Reader
	bytes int
}

// embed gives some rows of one table all that they embed.
func (a *assembly) embed(ctx context.Context, p *tableplan.Plan, outer []*part) error {
	for _, j := range p.Embeds {
		var wanted Set
		links := picker(p, j.OuterColumns)
		for _, o := range outer {
			wanted.addLink(j, links.pick(o.row))
		}
		inner, err := a.readInner(ctx, j, wanted.Tuples)
		if err == nil {
			err = a.embed(ctx, j.Inner, inner)
		}
		if err != nil {
			return err
		}
		groups := group(j, inner)
		for _, o := range outer {
			g := groups[links.pick(o.row).Key()]
			o.embedded = append(o.embedded, g.value(j))
			o.bytes = min(o.bytes+g.bytes, maxBytes+1) // shared rows can multiply without bound
			if o.refusal == nil {
				o.refusal = g.refusal
			}
		}
	}
	return nil
}

// readInner returns the rows of a join's inner table that have any of some values and pass its filter, in key order.
func (a *assembly) readInner(ctx context.Context, j *tableplan.Join, links []Tuple) (parts []*part, err error) {
	if len(links) == 0 {
		return nil, nil
	}
	keys := accessSet(j.Down, links)
	if j.Down.Index != nil {
		var found []Tuple
		var held assembly // the keys have a bound of their own, since they are let go once their rows are read
		for key, err := range a.rows(ctx, a.find(j.Inner, j.Down, links, 0)) {
			if err = held.count(key, err); err != nil {
				return nil, err
			}
			found = append(found, key)
		}
		if keys = keySet(found); len(found) == 0 {
			return nil, nil
		}
	}
	for row, err := range a.rows(ctx, a.request().Read(j.Inner.Info.Name, keys, j.Inner.Columns, spanner.ReadOptions{})) {
		if err != nil {
			return nil, err
		}
		matches, refusal := j.Inner.Matches(row)
		if refusal != nil {
			refusal = fmt.Errorf("filter of embed %s: %w", j.Name, refusal)
		} else if !matches {
			continue
		}
		if err := a.count(row, nil); err != nil {
			return nil, err
		}
		parts = append(parts, &part{row: row, bytes: sizeOf(row), refusal: refusal})
	}
	return parts, nil
}

// count adds a row to what the batch holds, unless reading it has failed.
func (a *assembly) count(row []*structpb.Value, failed error) error {
	if a.bytes += sizeOf(row); failed == nil && a.bytes > maxBytes {
		return errTooLarge
	}
	return failed
}

// siblings are the inner rows that have the same joining values, as the records to embed.
type siblings struct {
	records []*structpb.Value
	bytes   int
	refusal error
}

func group(j *tableplan.Join, inner []*part) map[string]siblings {
	groups, links := map[string]siblings{}, picker(j.Inner, j.InnerColumns)
	for _, p := range inner {
		link := links.pick(p.row).Key()
		g := groups[link]
		g.records = append(g.records, list(slices.Concat(j.Inner.Shown(p.row), p.embedded)))
		if g.bytes = min(g.bytes+p.bytes, maxBytes+1); g.refusal == nil {
			g.refusal = p.refusal
		}
		groups[link] = g
	}
	return groups
}

func (g siblings) value(j *tableplan.Join) *structpb.Value {
	switch {
	case j.Many:
		return list(g.records)
	case len(g.records) == 0:
		return null
	}
	return g.records[0]
}

var null = structpb.NewNullValue()

func list(values []*structpb.Value) *structpb.Value {
	return structpb.NewListValue(&structpb.ListValue{Values: values})
}

func sizeOf(values []*structpb.Value) (bytes int) {
	for _, v := range values {
		bytes += valueBytes + len(v.GetStringValue()) + sizeOf(v.GetListValue().GetValues())
	}
	return bytes
}
