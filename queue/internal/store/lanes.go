package store

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/queue/internal/claim"
)

// The due messages of a tenant wait in a lane: a section of the state index that has nothing else. So a receiver
// can serve tenants in turn, and a backlog of one is in no other's way.
//
// Receivers learn of lanes from bells. Whatever puts a message into a lane writes one of its bells, a row that is in
// the index by commit time. A bell is deleted only if its lane has been seen empty since it was written.

const (
	// MaxLaneText bounds the name of a tenant, and of a kind that has a handler.
	MaxLaneText = 256
	// bells is how many a lane has, so that its senders seldom write the same row.
	bells = 4
)

// laneText fits a name from SQL, which nothing has checked, into a bell's key.
func laneText(name string) string {
	return strings.ToValidUTF8(strings.ReplaceAll(name[:min(len(name), MaxLaneText+4)], "\n", " "), "")
}

func bellText(name claim.LaneName) string {
	if name.ByKind {
		return name.Tenant + "\n" + name.Kind[:min(len(name.Kind), MaxLaneText+4)]
	}
	return name.Tenant
}

// LaneID returns the shard of a lane's section.
func LaneID(name claim.LaneName) int64 { return keyHash(bellText(name)) }

// bellKey differs from the primary keys of a message and a schedule with the same text.
func bellKey(name claim.LaneName, i int64) spanner.Key {
	return spanner.Key{LaneID(name) + 2 + i, strings.ToValidUTF8(bellText(name), "")}
}

func laneOf(bell *claim.Entry) claim.Lane {
	l := claim.Lane{ID: bell.Hash - 2 - bell.Shard, RungAt: bell.ChangedAt}
	l.Tenant, l.Kind, l.ByKind = strings.Cut(bell.Key, "\n")
	return l
}

func (t Tables) bell(name claim.LaneName) write {
	i := rand.Int64N(bells)
	return t.otherRow(bellKey(name, i), claim.Bell, claim.Untimed, cells{"shard": i})
}

func (tx *Tx) ring(name claim.LaneName) {
	if !tx.rungLanes[name] && !tx.earlier.rungLanes[name] {
		tx.rungLanes[name] = true
		tx.writes = append(tx.writes, tx.bell(name))
	}
}

// rung returns a lane for each bell from the floors on.
func (r Reader) rung(ctx context.Context, floors Floors) (lanes []claim.Lane, err error) {
	var ranges []spanner.KeySet
	for _, s := range sectionsOf(claim.Bell) {
		ranges = append(ranges, s.between(floors[s], Never))
	}
	q := query{index: r.byState, keys: spanner.KeySets(ranges...), columns: stateIndexColumns, tag: "lanes"}
	rows, _, err := r.rows(ctx, q)
	for _, e := range Entries(rows) {
		lanes = append(lanes, laneOf(e))
	}
	return lanes, err
}

func laneSection(id int64) Section { return Section{claim.InLane, id} }

// loadFloors reads the stored floors of those lanes that have none yet.
func (r Reader) loadFloors(ctx context.Context, lanes []*claim.Lane) error {
	var unread []Section
	for _, l := range lanes {
		if l.Saved.IsZero() {
			unread = append(unread, laneSection(l.ID))
		}
	}
	if len(unread) == 0 {
		return nil
	}
	floors, _, err := r.readFloors(ctx, unread)
	for _, l := range lanes {
		if l.Saved.IsZero() && err == nil {
			l.Saved = later(floors[laneSection(l.ID)], claim.Untimed)
			l.Floor = l.Saved
		}
	}
	return err
}

// LaneHeads returns the first messages of lanes, as many as depth says, and raises their floors.
// now is the time of an earlier read.
func (r Reader) LaneHeads(
	ctx context.Context, lanes []*claim.Lane, depth func(*claim.Lane) int, now time.Time,
) (map[int64][]*claim.Entry, error) {
	if err := r.loadFloors(ctx, lanes); err != nil {
		return nil, err
	}
	spans := make([]span[int64], len(lanes))
	for i, l := range lanes {
		spans[i] = span[int64]{l.ID, laneSection(l.ID).between(l.Floor, Never), depth(l)}
	}
	slices.SortFunc(spans, func(a, b span[int64]) int { return cmp.Compare(a.id, b.id) })
	q := query{index: r.byState, columns: stateIndexColumns, tag: "lanes"}
	found, err := heads(ctx, r, q, spans, func(e *claim.Entry) int64 { return e.Shard })
	if err != nil {
		return nil, err
	}
	for _, l := range lanes {
		l.Floor = now
		if front := found[l.ID]; len(front) > 0 {
			l.Floor = front[0].ChangedAt
		}
	}
	return found, nil
}

// SaveLanes stores the floors of lanes, and deletes the bells of the empty ones that have not rung since.
func (tx *Tx) SaveLanes(ctx context.Context, moved, empty []*claim.Lane) error {
	for _, l := range slices.Concat(moved, empty) {
		tx.putFloor(laneSection(l.ID), l.Floor)
	}
	var keys []spanner.Key
	emptyAt := map[int64]time.Time{}
	for _, l := range empty {
		emptyAt[l.ID] = l.Floor
		for i := range int64(bells) {
			keys = append(keys, bellKey(l.LaneName, i))
		}
	}
	if len(keys) == 0 {
		return nil
	}
	rows, _, err := tx.rows(ctx, query{keys: spanner.KeySetFromKeys(keys...), columns: stateIndexColumns})
	for _, e := range Entries(rows) {
		if !e.ChangedAt.After(emptyAt[laneOf(e).ID]) {
			tx.write(spanner.Delete(tx.messages, spanner.Key{e.Hash, e.Key}))
		}
	}
	return err
}

// MoveToLane moves a due message to the end of a lane.
func (tx *Tx) MoveToLane(r *Row, name claim.LaneName) {
	change := cells{"shard": LaneID(name)}
	if r.State == claim.Claimed {
		change["last_error"], change["errors"] = r.LastError, r.errorList
	}
	tx.move(r.Key, claim.InLane, claim.Untimed, change)
	tx.ring(name)
}

// leaveLane adds a message's own shard to a change, if it is in a lane. There the column holds the lane's
// ID, so every move out of a lane needs this, or no receiver would find the message again.
func (r *Row) leaveLane(change cells) cells {
	if r.State == claim.InLane {
		change["shard"] = keyHash(r.Key) & (shards - 1)
	}
	return change
}

// Promote moves into their tenants' lanes those of the messages that are still due outside them. It does not see
// the transaction's own writes, so nothing else in it may move these messages.
func (tx *Tx) Promote(ctx context.Context, wanted []*claim.Entry, now time.Time) error {
	rows, err := tx.get(ctx, wanted, query{columns: statusColumns, exclusive: true})
	for _, e := range wanted {
		if r := rows[e.Key]; r.Is(e) && r.Due(now) && r.State == e.State {
			tx.MoveToLane(r, claim.LaneName{Tenant: r.Tenant})
		}
	}
	return err
}

// Tenants returns the tenant of each wanted message that has one, by key.
func (r Reader) Tenants(ctx context.Context, wanted []*claim.Entry) (map[string]string, error) {
	rows, err := r.get(ctx, wanted, query{columns: []string{"message_key", "tenant"}, tag: "lanes"})
	tenants := map[string]string{}
	for key, row := range rows {
		if row.Tenant != "" {
			tenants[key] = row.Tenant
		}
	}
	return tenants, err
}

// WithLanes returns a view that knows the lanes which may have messages, as counts and lists must.
func (v View) WithLanes(ctx context.Context) (View, error) {
	rung, err := v.rung(ctx, v.floors)
	if err != nil {
		return v, err
	}
	slices.SortFunc(rung, func(a, b claim.Lane) int { return cmp.Compare(a.ID, b.ID) })
	for _, l := range slices.CompactFunc(rung, func(a, b claim.Lane) bool { return a.ID == b.ID }) {
		v.Lanes = append(v.Lanes, &l)
	}
	return v, v.loadFloors(ctx, v.Lanes)
}
