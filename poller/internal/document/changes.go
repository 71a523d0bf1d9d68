package document

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/spez/spez/internal/changerecord"
	"github.com/spez/spez/poller/internal/problem"
	"github.com/spez/spez/poller/internal/tableplan"
)

// Changes gathers what a stream's records have done to one of a document's tables.
type Changes struct {
	plan *tableplan.Plan
	// keys are those of the rows that were written in a way that a document could show.
	keys Set
	// prior has, by key, the versions that a row had before it was deleted, or its prior columns
	// were changed. Only the key and those columns are filled in.
	prior map[string][][]*structpb.Value
	// unsure has the keys of the rows whose prior columns could not be read.
	unsure map[string]bool

	keyColumns, priorColumns []string
	effects                  map[string]effect
	types                    map[changerecord.JSON]changerecord.Type
}

// effect is what a write to one column can change.
type effect struct{ document, prior bool }

// NewChanges returns none, for the table of a plan.
func NewChanges(p *tableplan.Plan) *Changes {
	return &Changes{
		plan: p, prior: map[string][][]*structpb.Value{}, keyColumns: p.KeyColumns(), priorColumns: p.Prior(),
		unsure: map[string]bool{}, effects: map[string]effect{}, types: map[changerecord.JSON]changerecord.Type{},
	}
}

// Held reports whether a consumer may hold the document of a root with a [Tuple.Key] from before it was deleted,
// or changed in what decides whether it is sent. It returns the version that may have been sent, if that is known.
func (c *Changes) Held(key string) (before []*structpb.Value, held bool) {
	for _, version := range slices.Backward(c.prior[key]) {
		if c.plan.MayHaveSent(version) {
			return version, true
		}
	}
	return nil, c.unsure[key]
}

// Add adds a record of the table. If that lacks old values that are needed, it reads them.
func (c *Changes) Add(ctx context.Context, record *changerecord.Change) error {
	var lacking []Tuple
	now, before := changerecord.Values{}, changerecord.Values{}
	for _, mod := range record.Mods {
		if err := now.Read(mod); err != nil {
			return err
		}
		if err := before.Read(changerecord.Mod{Keys: mod.Keys, NewValues: mod.OldValues}); err != nil {
			return err
		}
		e := c.effectOf(record, now, before)
		if !e.document {
			continue
		}
		key, whole, err := c.values(record, c.keyColumns, now)
		if err != nil {
			return err
		} else if !whole {
			return problem.Fatal("run `spez rewind --to now`", "a change to %s has another key than the table has now", record.Table)
		}
		if c.keys.Add(key); !e.prior {
			continue
		}
		if record.CaptureType == "NEW_ROW_AND_OLD_VALUES" {
			before.Inherit(now) // old values are given only for what was written
		}
		switch prior, whole, err := c.values(record, c.priorColumns, before); {
		case err != nil:
			return err
		case whole:
			c.addPrior(key, prior)
		default:
			lacking = append(lacking, key)
		}
	}
	return c.readPrior(ctx, record, lacking)
}

// effectOf says what one mod can have changed.
func (c *Changes) effectOf(record *changerecord.Change, now, before changerecord.Values) (all effect) {
	if record.ModType != "UPDATE" {
		return effect{document: true, prior: record.ModType != "INSERT"}
	}
	written := now
	if strings.Contains(record.CaptureType, "OLD") {
		written = before
	}
	for name := range written {
		if c.plan.Info.IsKey(name) || now[name] == before[name] && !isTimestamp(now[name]) {
			continue
		}
		e, known := c.effects[name]
		if !known {
			e = effect{c.plan.DependsOn(c.plan.Columns, name), c.plan.DependsOn(c.priorColumns, name)}
			c.effects[name] = e
		}
		all = effect{all.document || e.document, all.prior || e.prior}
	}
	return all
}

// isTimestamp reports whether a value is one. The emulator's records cut those to seconds, so two can look equal.
func isTimestamp(raw changerecord.JSON) bool {
	_, err := time.Parse(`"`+time.RFC3339+`"`, string(raw))
	return err == nil
}

// values returns some columns of a mod, unless it lacks one.
func (c *Changes) values(record *changerecord.Change, columns []string, mod changerecord.Values) (_ Tuple, whole bool, err error) {
	values := make(Tuple, len(columns))
	for n, name := range columns {
		i := slices.IndexFunc(record.Columns, func(column changerecord.Column) bool { return column.Name == name })
		if i < 0 || mod[name] == "" {
			return nil, false, nil
		}
		text := record.Columns[i].Type
		if _, parsed := c.types[text]; !parsed {
			if c.types[text], err = changerecord.ParseType(text); err != nil {
				return nil, false, err
			}
		}
		if values[n], err = c.types[text].Wire(mod[name], nil); err != nil {
			return nil, false, fmt.Errorf("column %s of %s: %w", name, record.Table, err)
		}
	}
	return values, true, nil
}

func (c *Changes) addPrior(key, prior Tuple) {
	row := RowOf(c.plan, key)
	for n, i := range picker(c.plan, c.priorColumns) {
		row[i] = prior[n]
	}
	c.prior[key.Key()] = append(c.prior[key.Key()], row)
}

// readPrior reads some rows as they were just before a record's commit.
func (c *Changes) readPrior(ctx context.Context, record *changerecord.Change, keys []Tuple) error {
	r := Reader{Plan: c.plan, At: record.CommitTime.Add(-time.Nanosecond)}
	columns := slices.Concat(c.keyColumns, c.priorColumns)
	for part := range slices.Chunk(keys, BatchRows) {
		rows, err := r.collect(ctx, r.request().Read(c.plan.Info.Name, keySet(part), columns, spanner.ReadOptions{}))
		switch {
		case status.Code(err) == codes.NotFound:
			for _, key := range part { // the table lacked one of those columns then
				c.unsure[key.Key()] = true
			}
		case status.Code(err) == codes.FailedPrecondition:
			return problem.Fatal("give the stream the value_capture_type NEW_ROW_AND_OLD_VALUES, or for a generated column "+
				"raise version_retention_period; then set snapshot=true and run `spez rewind --to now`",
				"changes to %s at %s lack old values that say which documents they touch, and Spanner no longer has those rows",
				record.Table, record.CommitTime.Format(time.RFC3339))
		case err != nil:
			return err
		}
		for _, row := range rows {
			c.addPrior(row[:len(c.keyColumns)], row[len(c.keyColumns):])
		}
	}
	return nil
}
