package document

import (
	"context"
	"slices"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/poller/internal/tableplan"
)

// manyHolders is the number of rows from which those that hold one changed row are worth a unit of their own.
const manyHolders = 1000

// Search goes up from changed rows to the roots of the documents that hold them at the reader's time.
//
// It may miss a document that held a row between its change and that time. But then a row on the way
// up has been moved or deleted since, and the search for that change starts from the link that it had.
type Search struct {
	Reader
	// Found gets the keys of roots, of which some may repeat or not exist.
	Found func(ctx context.Context, keys []Tuple) error
	// Defer, if set, is given a link that very many outer rows have, in place of following it.
	Defer func(ctx context.Context, j *tableplan.Join, link Tuple) error
}

// FromKeys searches from some rows of one of the document's tables.
func (s Search) FromKeys(ctx context.Context, p *tableplan.Plan, keys []Tuple) error {
	if len(keys) == 0 {
		return nil
	}
	if p.Join == nil {
		return s.Found(ctx, keys)
	}
	var links Set
	if err := s.addLinks(ctx, &links, p, keys); err != nil {
		return err
	}
	return s.fromLinks(ctx, p.Join, links.Tuples)
}

// From searches from the changes to one of the document's tables.
func (s Search) From(ctx context.Context, c *Changes) error {
	j := c.plan.Join
	if j == nil {
		return s.FromKeys(ctx, c.plan, c.keys.Tuples)
	}
	var links Set
	inner := picker(c.plan, j.InnerColumns)
	for _, rows := range c.prior {
		for _, row := range rows {
			links.addLink(j, inner.pick(row))
		}
	}
	if err := s.addLinks(ctx, &links, c.plan, c.keys.Tuples); err != nil {
		return err
	}
	return s.fromLinks(ctx, j, links.Tuples)
}

// addLinks adds the values by which some rows are joined to the outer table.
func (s Search) addLinks(ctx context.Context, links *Set, p *tableplan.Plan, keys []Tuple) error {
	j := p.Join
	if inKey := placesIn(p.KeyColumns(), j.InnerColumns); !slices.Contains(inKey, -1) {
		for _, key := range keys {
			links.addLink(j, inKey.pick(key))
		}
		return nil
	}
	for part := range slices.Chunk(keys, BatchRows) {
		rows, err := s.collect(ctx, s.request().Read(p.Info.Name, keySet(part), j.InnerColumns, spanner.ReadOptions{}))
		if err != nil {
			return err
		}
		for _, link := range rows {
			links.addLink(j, link)
		}
	}
	return nil
}

func (s Search) fromLinks(ctx context.Context, j *tableplan.Join, links []Tuple) error {
	for part := range slices.Chunk(links, BatchRows) {
		if err := s.climb(ctx, j, part); err != nil {
			return err
		}
	}
	return nil
}

// climb searches from the outer rows that have any of some links.
func (s Search) climb(ctx context.Context, j *tableplan.Join, links []Tuple) error {
	if j.Up.Whole {
		keys := make([]Tuple, len(links))
		for i, link := range links {
			keys[i] = places(j.Up.Order).pick(link)
		}
		return s.FromKeys(ctx, j.Outer, keys)
	}
	if s.Defer == nil {
		return s.climbAll(ctx, j, links)
	}
	limit := manyHolders + 4*(len(links)-1)
	keys, err := s.collect(ctx, s.find(j.Outer, j.Up, links, limit+1))
	switch {
	case err != nil:
		return err
	case len(keys) <= limit:
		return s.FromKeys(ctx, j.Outer, keys)
	case len(links) == 1:
		return s.Defer(ctx, j, links[0])
	}
	if err := s.climb(ctx, j, links[:len(links)/2]); err != nil {
		return err
	}
	return s.climb(ctx, j, links[len(links)/2:])
}

// climbAll is climb for however many outer rows there are.
func (s Search) climbAll(ctx context.Context, j *tableplan.Join, links []Tuple) error {
	var keys []Tuple
	for key, err := range s.rows(ctx, s.find(j.Outer, j.Up, links, 0)) {
		if keys = append(keys, key); err == nil && len(keys) == BatchRows {
			keys, err = nil, s.FromKeys(ctx, j.Outer, keys)
		}
		if err != nil {
			return err
		}
	}
	return s.FromKeys(ctx, j.Outer, keys)
}
