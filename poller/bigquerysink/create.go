package bigquerysink

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"google.golang.org/api/bigquery/v2"

	"github.com/spez/spez/avro"
	"github.com/spez/spez/poller/copysink"
)

const maxClusterColumns = 4

func backquoted(names []string) string { return "`" + strings.Join(names, "`, `") + "`" }

// DDL returns the statement that creates a table's copy.
func (s *Sink) DDL(schema *avro.Schema) (string, error) {
	t, err := newTable(schema)
	if err != nil {
		return "", err
	}
	var lines []string
	for _, f := range t.fields() {
		lines = append(lines, "`"+f.Name+"` "+f.Type)
	}
	return fmt.Sprintf("CREATE TABLE IF NOT EXISTS `%s` (\n  %s,\n  PRIMARY KEY (%s) NOT ENFORCED\n) CLUSTER BY %s",
		s.Names(schema.Table()).Table, strings.Join(lines, ",\n  "), backquoted(t.primaryKey()), backquoted(t.cluster())), nil
}

// cluster returns the columns by which queries find rows: the source's key, as far as BigQuery can cluster by it.
func (t *table) cluster() (names []string) {
	for _, c := range t.columns {
		if c.Key && c.kind != "FLOAT64" && len(names) < maxClusterColumns {
			names = append(names, c.name)
		}
	}
	if names == nil {
		return []string{rowColumn}
	}
	return names
}

// Create makes a table's copy, topics and subscriptions where they are missing, and migrates a copy that an earlier
// release made. It leaves any other change to the feed that owns the copy. The dataset must exist. It is safe to
// repeat.
func (s *Sink) Create(ctx context.Context, schema *avro.Schema) error {
	t, err := newTable(schema)
	if err != nil {
		return err
	}
	names := s.Names(schema.Table())
	if err := s.createTable(ctx, schema.Table(), t); err != nil {
		return err
	}
	made, err := s.createSubscriptions(ctx, names)
	if err != nil {
		return err
	}
	for err = copysink.ErrStale; errors.Is(err, copysink.ErrStale); {
		err = s.migrate(ctx, schema.Table(), t, made)
	}
	if err != nil {
		return err
	}
	return s.CheckSchema(ctx, schema)
}

func (s *Sink) createTable(ctx context.Context, source string, t *table) error {
	_, err := s.get(ctx, source)
	if hasStatus(err, http.StatusNotFound) {
		key := &bigquery.TableConstraintsPrimaryKey{Columns: t.primaryKey()}
		ref := &bigquery.TableReference{ProjectId: s.cfg.Project, DatasetId: s.cfg.Dataset, TableId: tableID(source)}
		_, err = s.cfg.BigQuery.Tables.Insert(s.cfg.Project, s.cfg.Dataset, &bigquery.Table{
			TableReference:   ref,
			Schema:           &bigquery.TableSchema{Fields: t.fields()},
			TableConstraints: &bigquery.TableConstraints{PrimaryKey: key},
			Clustering:       &bigquery.Clustering{Fields: t.cluster()},
		}).Context(ctx).Do()
	}
	if hasStatus(err, http.StatusConflict) { // a rival has made it
		return nil
	}
	return explain(s.Names(source), err)
}

// migrate adds Spez's own columns to a table that lacks them. It vouches for the rows of
// one of the first format, unless its subscriptions are new and so may have missed some.
func (s *Sink) migrate(ctx context.Context, source string, t *table, made stamps) error {
	names := s.Names(source)
	found, err := s.get(ctx, source)
	if err != nil {
		return explain(names, err)
	}
	n, err := noteOf(names, found)
	changed := &bigquery.Table{Schema: withFields(found, ownFields())}
	if err != nil || len(changed.Schema.Fields) == len(fieldsOf(found)) {
		return err
	}
	if n.Format == 0 && made.adopted() {
		changed.Description = describe(found, made, migrated(t, found))
	}
	return s.patch(ctx, source, found, changed)
}

// migrated returns the record of a table of the first format, which has no owner yet. It calls for a resync
// if the table may have values that are no longer sent: in a column that is hashed now, or is not sent at all.
func migrated(t *table, found *bigquery.Table) (r copysink.Record) {
	for _, c := range t.columns {
		if f := findField(found, c.name); f != nil && c.takes(f) && c.base != avro.Hashed {
			r.Columns = append(r.Columns, copysink.Tag(c.Column))
		}
	}
	for _, f := range fieldsOf(found) {
		if !slices.ContainsFunc(t.columns, func(c *column) bool { return strings.EqualFold(c.name, f.Name) }) {
			r.Columns = append(r.Columns, copysink.Tag(avro.Column{Name: f.Name}))
		}
	}
	return r
}
