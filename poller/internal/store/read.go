package store

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/state"
)

const readTag = "spez-state"

// reader reads in either kind of transaction.
type reader struct {
	txn interface {
		ReadWithOptions(context.Context, string, spanner.KeySet, []string, *spanner.ReadOptions) *spanner.RowIterator
	}
	feed string
}

func (r reader) all() spanner.KeySet { return spanner.Key{r.feed}.AsPrefix() }

func (r reader) read(ctx context.Context, t table, keys spanner.KeySet, columns ...string) *spanner.RowIterator {
	return r.txn.ReadWithOptions(ctx, t.name, keys, columns, &spanner.ReadOptions{RequestTag: readTag})
}

// decode reads a column of JSON, and leaves the value alone if that is NULL.
func decode[T any](column spanner.NullString, value *T) error {
	if !column.Valid {
		return nil
	}
	return json.Unmarshal([]byte(column.StringVal), value)
}

// feedRow reads the feed's own row, and its tables' histories if asked. It reports whether
// they are stored in an older format.
func (r reader) feedRow(ctx context.Context, history bool) (v *state.View, older bool, err error) {
	v = &state.View{History: map[string]state.History{}}
	err = r.read(ctx, feeds, spanner.Key{r.feed}, feeds.names()[1:]...).Do(func(row *spanner.Row) error {
		var version int64
		var source, bindings, exit, copied spanner.NullString
		var wanted, paused spanner.NullTime
		if err := row.Columns(&version, &source, &bindings, &wanted, &paused, &exit, &copied); err != nil {
			return err
		}
		if version > format {
			return problem.Fatal("upgrade this one",
				"a newer Spez wrote this feed's state in format %d, and this release reads up to %d", version, format)
		}
		older, v.Wanted, v.Paused = version < format, wanted.Time, paused.Time
		return errors.Join(decode(source, &v.Feed), decode(bindings, &v.Bindings),
			decode(exit, &v.Exit), decode(copied, &v.Copied))
	})
	switch {
	case err != nil:
	case older:
		err = r.format2(ctx, v)
	case history:
		err = r.histories(ctx, r.all(), v)
	}
	return v, older, err
}

func (r reader) histories(ctx context.Context, keys spanner.KeySet, v *state.View) error {
	return r.read(ctx, histories, keys, histories.names()[1:]...).Do(func(row *spanner.Row) error {
		var table string
		var text spanner.NullString
		var h state.History
		err := errors.Join(row.Columns(&table, &text), decode(text, &h))
		v.History[table] = h
		return err
	})
}

// Replicas returns those of the named replicas that exist.
func (r reader) Replicas(ctx context.Context, ids ...string) ([]state.Replica, error) {
	if len(ids) == 0 {
		return nil, nil
	}
	keys := make([]spanner.Key, len(ids))
	for i, id := range ids {
		keys[i] = spanner.Key{r.feed, id}
	}
	return r.replicas(ctx, spanner.KeySetFromKeys(keys...), false)
}

func (r reader) replicas(ctx context.Context, keys spanner.KeySet, health bool) (found []state.Replica, err error) {
	columns := []string{"replica", "scope", "renewed_at", "lease_ms", "shaping"}
	if health {
		columns = append(columns, "health")
	}
	err = r.read(ctx, replicas, keys, columns...).Do(func(row *spanner.Row) error {
		var rep state.Replica
		var millis int64
		var shaping, health spanner.NullString
		into := []any{&rep.ID, &rep.Scope, &rep.Renewed, &millis, &shaping, &health}
		err := errors.Join(row.Columns(into[:len(columns)]...), decode(shaping, &rep.Shaping), decode(health, &rep.Health))
		rep.Lease = time.Duration(millis) * time.Millisecond
		found = append(found, rep)
		return err
	})
	return found, err
}

// AllUnits returns the feed's units in key order.
func (r reader) AllUnits(ctx context.Context) ([]state.Unit, error) { return r.units(ctx, r.all()) }

// Units returns those of the named units that exist.
func (r reader) Units(ctx context.Context, ids ...state.UnitID) (map[state.UnitID]state.Unit, error) {
	byID := make(map[state.UnitID]state.Unit, len(ids))
	if len(ids) == 0 {
		return byID, nil
	}
	keys := make([]spanner.Key, len(ids))
	for i, id := range ids {
		keys[i] = r.unitKey(id)
	}
	found, err := r.units(ctx, spanner.KeySetFromKeys(keys...))
	for _, u := range found {
		byID[u.UnitID] = u
	}
	return byID, err
}

func (r reader) unitKey(id state.UnitID) spanner.Key {
	return spanner.Key{r.feed, string(id.Kind), id.Table, id.Part}
}

func (r reader) units(ctx context.Context, keys spanner.KeySet) (found []state.Unit, err error) {
	err = r.read(ctx, units, keys, units.names()[1:]...).Do(func(row *spanner.Row) error {
		var u state.Unit
		var position spanner.NullString
		if err := row.Columns((*string)(&u.Kind), &u.Table, &u.Part, &u.Owner, &u.Token, &u.Seq, &position); err != nil {
			return err
		}
		if err := decode(position, &u.Position); err != nil {
			return fmt.Errorf("the stored position of %s %s is damaged: %w", u.Kind, u.Table, err)
		}
		found = append(found, u)
		return nil
	})
	return found, err
}
