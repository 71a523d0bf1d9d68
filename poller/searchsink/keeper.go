package searchsink

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"time"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/copysink"
)

const (
	// noteFormat is the version of a stored note.
	noteFormat = 1
	// lookMaxAge is how long a look at an index may stand for it, as long as it shows nothing wrong.
	lookMaxAge   = time.Second
	maxWitnesses = 3
)

// note is what the sink stores of a table, in a document of its own index whose ID is the table's index.
type note struct {
	Format int             `json:"format"`
	Record copysink.Record `json:"record"`
	// Identity is that of the index which the record describes.
	Identity string `json:"identity"`
	// Through is a time up to which the index has all changes. It goes back if the whole cluster is restored.
	Through time.Time `json:"through,omitzero"`
	// Witnesses are the IDs of a few documents. If all go, and not by the sink's hand, the index was emptied.
	// A count would not show that of an index which the feed is writing to.
	Witnesses []string `json:"witnesses,omitempty"`

	stored hit
}

// look is what was seen of an index. Its identity is empty if there is none.
type look struct {
	at       time.Time
	identity string
	// Of the witnesses that were asked for, kept are those that the sink has not deleted itself.
	asked, kept []string
	emptied     bool
}

// keeper is the [copysink.Keeper] of a Sink. An index takes each change as it comes, so a step only
// ends resyncs, and notes how far the index is.
type keeper struct{ *Sink }

func (k keeper) Name() string { return k.name(k.cfg.Prefix + "*") }

// notes returns the note of each table that has one.
func (s *Sink) notes(ctx context.Context, tables []string) (map[string]note, error) {
	notes, ids := map[string]note{}, make([]string, len(tables))
	for i, table := range tables {
		ids[i] = s.Index(table)
	}
	if len(ids) == 0 {
		return notes, nil
	}
	hits, err := s.get(ctx, s.recordIndex(), ids, true)
	if missingIndex(err) {
		return notes, nil
	} else if err != nil {
		return nil, err
	}
	for i, h := range hits {
		if !h.Found {
			continue
		}
		n := note{stored: h}
		if err := json.Unmarshal(h.Source, &n); err != nil || n.Format != noteFormat {
			return nil, failure.Refuse("the note on %s in index %s has format %d, and this release reads %d: upgrade Spez",
				ids[i], s.recordIndex(), n.Format, noteFormat)
		}
		notes[tables[i]] = n
	}
	return notes, nil
}

func (k keeper) Inspect(ctx context.Context, _ string, tables []string) (copysink.Status, error) {
	status := copysink.Status{Stages: true, Records: map[string]copysink.Record{}, Damage: map[string]string{}}
	notes, err := k.notes(ctx, tables)
	if err != nil {
		return status, err
	}
	for _, table := range tables {
		n, known := notes[table]
		if !known {
			continue
		}
		if len(status.Records) == 0 || n.Through.Before(status.Through) {
			status.Through = n.Through
		}
		status.Records[table] = n.Record
		status.Version += fmt.Sprintf("%d.%d ", n.stored.Term, n.stored.SeqNo)
		if status.Damage[table], err = k.damage(ctx, table, n); err != nil {
			return status, err
		}
	}
	return status, nil
}

func (s *Sink) lastLook(table string) look {
	stored, _ := s.looks.Load(table)
	l, _ := stored.(look)
	return l
}

// damage says what has happened to a table's index behind the feed's back, if anything.
func (s *Sink) damage(ctx context.Context, table string, n note) (_ string, err error) {
	l := s.lastLook(table)
	if time.Since(l.at) > lookMaxAge || l.identity != n.Identity || l.emptied || !slices.Equal(l.asked, n.Witnesses) {
		if l, err = s.look(ctx, table, n.Witnesses); err != nil {
			return "", err
		}
	}
	switch {
	case l.identity == "":
		return "its index was deleted", nil
	case l.identity != n.Identity:
		return "its index was restored or replaced", nil
	case l.emptied:
		return "its index was emptied", nil
	}
	return "", nil
}

func (s *Sink) look(ctx context.Context, table string, witnesses []string) (l look, err error) {
	l.at, l.asked = time.Now(), witnesses
	if l.identity, err = s.identityOf(ctx, s.Index(table)); err == nil && len(witnesses) > 0 {
		l.kept, l.emptied, err = s.findWitnesses(ctx, s.Index(table), witnesses)
	}
	if missingIndex(err) {
		l, err = look{}, nil
	}
	if err == nil {
		s.looks.Store(table, l)
	}
	return l, err
}

// findWitnesses returns the documents that are there or have gone without a tombstone,
// and whether all of those have gone.
func (s *Sink) findWitnesses(ctx context.Context, index string, ids []string) (kept []string, gone bool, err error) {
	documents, err := s.get(ctx, index, ids, false)
	if err != nil || !slices.ContainsFunc(documents, func(h hit) bool { return !h.Found }) {
		return ids, false, err
	}
	wanted := make([]target, len(ids))
	for i, id := range ids {
		wanted[i] = s.tombstoneOf(index, id)
	}
	tombstones, err := s.versions(ctx, wanted)
	if missingIndex(err) {
		tombstones = make([]hit, len(ids))
	} else if err != nil {
		return nil, false, err
	}
	for i, id := range ids {
		if documents[i].Found || !tombstones[i].Found {
			kept = append(kept, id)
		}
	}
	return kept, len(kept) > 0 && !slices.ContainsFunc(documents, func(h hit) bool { return h.Found }), nil
}

// chooseWitnesses replaces those that the sink has deleted. The server lists old documents first, which are
// the least likely to be written again.
func (s *Sink) chooseWitnesses(ctx context.Context, table string, ids []string) ([]string, error) {
	if l := s.lastLook(table); slices.Equal(l.asked, ids) {
		ids = slices.Clone(l.kept)
	}
	if len(ids) == maxWitnesses {
		return ids, nil
	}
	var reply struct{ Hits struct{ Hits []hit } }
	path := fmt.Sprintf("%s/_search?size=%d&sort=_doc&_source=false&track_total_hits=false",
		s.Index(table), maxWitnesses)
	err := s.call(ctx, http.MethodGet, path, nil, &reply)
	for _, h := range reply.Hits.Hits {
		if len(ids) < maxWitnesses && !slices.Contains(ids, h.ID) {
			ids = append(ids, h.ID)
		}
	}
	return ids, err
}

// checkAdoptable refuses an index with documents that no feed has written. A resync would delete them.
func (s *Sink) checkAdoptable(ctx context.Context, table string) error {
	noted := func() (bool, error) {
		notes, err := s.notes(ctx, []string{table})
		return len(notes) > 0, err
	}
	if ours, err := noted(); ours || err != nil {
		return err
	}
	if err := s.refresh(ctx, s.Index(table)); err != nil {
		return err
	}
	if n, err := s.count(ctx, s.Index(table), true); n == 0 || err != nil {
		return err
	}
	if ours, err := noted(); ours || err != nil { // another replica has just begun to fill it
		return err
	}
	return failure.Refuse("index %s has documents that no feed has written, and a copy keeps only its table's rows: "+
		"set searchPrefix, or empty the index", s.Index(table))
}

// unchanged returns the tables' notes, or [copysink.ErrStale] if one has another record now, or has gone back.
func (k keeper) unchanged(ctx context.Context, seen copysink.Status, tables []string) (map[string]note, error) {
	notes, err := k.notes(ctx, tables)
	changed := func(table string) bool {
		n, known := notes[table]
		return !reflect.DeepEqual(n.Record, seen.Records[table]) || known && n.Through.Before(seen.Through)
	}
	if err == nil && slices.ContainsFunc(tables, changed) {
		err = copysink.ErrStale
	}
	return notes, err
}

// addNote has a request store a note, unless the one that it was read from has changed.
func (k keeper) addNote(b *bulk, table string, n note) {
	n.Format = noteFormat
	action, t := "create", target{Index: k.recordIndex(), ID: k.Index(table)}
	if n.stored.Found {
		action, t.IfSeqNo, t.IfTerm = "index", &n.stored.SeqNo, n.stored.Term
	}
	b.add(action, t, encode(n))
}

func (k keeper) Prepare(ctx context.Context, _ string, seen copysink.Status, tables []copysink.Table) error {
	for _, t := range tables {
		notes, err := k.unchanged(ctx, seen, []string{t.Name})
		if err != nil {
			return err
		}
		if t.Schema != nil {
			if err := k.Create(ctx, t.Schema); err != nil {
				return err
			}
		}
		n, known := notes[t.Name]
		if !known {
			n.Through = seen.Through // or the other tables would seem to have gone back
		}
		// Only a resync that is yet to begin vouches for whichever index is there now.
		if n.Record = t.Record; !t.Record.Filled && t.Record.Since.Equal(t.Record.Checked) && t.Schema != nil {
			l, err := k.look(ctx, t.Name, nil)
			if err != nil {
				return err
			}
			n.Identity = l.identity
		}
		if !t.Record.Filled {
			n.Witnesses = nil
		}
		var request bulk
		k.addNote(&request, t.Name, n)
		if err := k.write(ctx, request, copysink.ErrStale); err != nil {
			return err
		}
	}
	return nil
}

func (k keeper) Advance(ctx context.Context, _ string, seen copysink.Status, step copysink.Step) error {
	notes, err := k.unchanged(ctx, seen, step.Tables)
	if err != nil {
		return err
	}
	var request bulk
	for table, n := range notes {
		swept := slices.Contains(step.Sweep, table)
		if swept {
			if err := k.sweep(ctx, table, n.Record.Since); err != nil {
				return err
			}
			n.Record.Filled = true
		}
		if !swept && !step.Through.After(n.Through) {
			continue
		}
		if n.Record.Settings != "" { // a disowned table is resynced whatever befalls it, and may have no index
			if n.Witnesses, err = k.chooseWitnesses(ctx, table, n.Witnesses); err != nil {
				return err
			}
		}
		n.Through = slices.MaxFunc([]time.Time{n.Through, step.Through}, time.Time.Compare)
		k.addNote(&request, table, n)
	}
	if err := k.write(ctx, request, copysink.ErrStale); err != nil {
		return err
	}
	return k.purgeTombstones(ctx, step.Tables, step.Through)
}

// sweep deletes the documents from before a resync.
// The deletes count as made just before it, so none removes a later write.
func (k keeper) sweep(ctx context.Context, table string, since time.Time) error {
	index := k.Index(table)
	err := k.scroll(ctx, index, func(page []hit) error {
		var deletes []document
		for _, h := range page {
			if h.Version < since.UnixNano() {
				deletes = append(deletes, document{id: h.ID, version: since.UnixNano() - 1})
			}
		}
		return k.store(ctx, index, deletes)
	})
	if err != nil {
		return err
	}
	return k.refresh(ctx, index)
}
