package store

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/state"
)

// This file is all that knows formats 1 and 2, which differ only in their kinds of unit. They kept a
// feed's destinations, histories and pause in further rows of spez_feeds, under keys with a '#'.
//
// The schema's part of the migration only adds, so the other feeds of a database go on as they are.
// A feed's own rows move in the first commit that changes them, and its older replicas then stop.

// UpgradeDDL is [DDL], and then adds the columns which the older tables lack.
func UpgradeDDL(d dialect.Dialect) []string {
	statements := DDL(d)
	for _, t := range tables {
		for _, c := range t.columns {
			if c.columnType == optionalText || c.columnType == optionalTime {
				statements = append(statements,
					fmt.Sprintf("ALTER TABLE %s ADD COLUMN IF NOT EXISTS %s", t.name, c.definition(d)))
			}
		}
	}
	return statements
}

// IsOlder reports whether the feed's rows are in an older format.
func (s Store) IsOlder(ctx context.Context) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	txn := s.Client.ReadOnlyTransaction()
	defer txn.Close()
	_, older, err := reader{txn, s.Feed}.feedRow(ctx, false)
	return older, s.explain(err)
}

// Migrate brings the feed's rows to today's format, if it has any.
func (s Store) Migrate(ctx context.Context) error {
	return s.Update(ctx, "spez-migrate", func(ctx context.Context, tx *Tx) error {
		_, err := tx.open(ctx, false)
		return err
	})
}

// migrate stores in today's format what format2 has read.
func (tx *Tx) migrate(v *state.View) {
	tx.Apply(state.Change{Feed: v.Feed, Bindings: v.Bindings, Wanted: v.Wanted, History: v.History})
	tx.set("paused_at", nullTime(v.Paused))
	tx.putExit(v.Exit)
	tx.Write(spanner.Delete(feeds.name, tx.furtherRows()))
}

// isFurtherRow reports whether a key of spez_feeds names no feed. No feed's name can hold a '#'.
func isFurtherRow(key string) bool { return strings.Contains(key, "#") }

func (r reader) furtherRows() spanner.KeySet {
	under := func(prefix string) spanner.KeyRange {
		return spanner.KeyRange{Start: spanner.Key{prefix + "#"}, End: spanner.Key{prefix + "$"}}
	}
	return spanner.KeySets(under(r.feed), under("#health:"+r.feed))
}

// format2 adds the feed's further rows to a view of its own row.
func (r reader) format2(ctx context.Context, v *state.View) error {
	var ties struct {
		Destinations map[string]string `json:"destinations"`
		HashKeys     map[string]string `json:"hash_keys"`
		Removed      []string          `json:"removed"`
	}
	v.Bindings = map[string]state.Binding{}
	err := r.read(ctx, feeds, r.furtherRows(), "feed", "source").Do(func(row *spanner.Row) error {
		key, text := row.ColumnValue(0).GetStringValue(), []byte(row.ColumnValue(1).GetStringValue())
		switch name, isFeeds := strings.CutPrefix(key, r.feed+"#"); {
		case !isFeeds:
			exitOfFormat2(v, key[strings.LastIndex(key, "#")+1:], text)
		case name == "ties":
			return json.Unmarshal(text, &ties)
		case name == "wanted":
			return json.Unmarshal(text, &v.Wanted)
		case name == "paused":
			return json.Unmarshal(text, &struct{ Since *time.Time }{&v.Paused})
		case strings.HasPrefix(name, "table:"):
			return historyOfFormat2(v, strings.TrimPrefix(name, "table:"), text)
		}
		return nil
	})
	for table, destination := range ties.Destinations {
		b := v.Bindings[table]
		b.Destination = destination
		v.Bindings[table] = b
	}
	for table, key := range ties.HashKeys {
		b := v.Bindings[table]
		b.HashKey, b.DigestOnly = key, true
		v.Bindings[table] = b
	}
	v.Feed.Removed = ties.Removed
	v.Feed.Tables = slices.DeleteFunc(v.Feed.Tables, func(t string) bool { return slices.Contains(ties.Removed, t) })
	return err
}

func historyOfFormat2(v *state.View, table string, text []byte) error {
	var h state.History
	var rest struct{ Shaping struct{ Digest string } }
	err := errors.Join(json.Unmarshal(text, &h), json.Unmarshal(text, &rest))
	v.History[table] = h
	v.Bindings[table] = state.Binding{Shaping: rest.Shaping.Digest, DigestOnly: rest.Shaping.Digest != ""}
	return err
}

// exitOfFormat2 keeps the one part of a replica's health that outlasts it.
func exitOfFormat2(v *state.View, replica string, text []byte) {
	var health struct{ Exit problem.Problem }
	if json.Unmarshal(text, &health) == nil && health.Exit.Since.After(v.Exit.Since) {
		v.Exit = health.Exit
		v.Exit.Replica = replica
	}
}
