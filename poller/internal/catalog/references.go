package catalog

import (
	"context"
	"time"
)

// Reference is a foreign key: some Columns of a Table equal the Referenced ones of its Target.
type Reference struct {
	Table, Target       string
	Columns, Referenced []string
}

const referencesSQL = `SELECT own.table_schema, own.table_name, own.constraint_name, own.column_name,
	target.table_schema AS target_schema, target.table_name AS target_name, target.column_name AS target_column
FROM information_schema.referential_constraints AS r
JOIN information_schema.key_column_usage AS own
	ON own.constraint_schema = r.constraint_schema AND own.constraint_name = r.constraint_name
JOIN information_schema.key_column_usage AS target
	ON target.constraint_schema = r.unique_constraint_schema AND target.constraint_name = r.unique_constraint_name
	AND target.ordinal_position = own.position_in_unique_constraint
ORDER BY own.table_schema, own.table_name, own.constraint_name, own.ordinal_position`

// References returns the foreign keys among some tables, as they were at a time. The tables are keyed by [Fold].
func (c *Catalog) References(ctx context.Context, at time.Time, tables map[string]*Table) (all []Reference, err error) {
	r := c.open(ctx, c.Client.Single(), at)
	var last [2]string
	r.query(ctx, referencesSQL, func(f row) {
		table, target := Fold(r.tableName(f)), Fold(r.qualified(f.text("target_schema"), f.text("target_name")))
		if tables[table] == nil || tables[target] == nil {
			return
		}
		if constraint := [2]string{table, f.text("constraint_name")}; constraint != last {
			all, last = append(all, Reference{Table: table, Target: target}), constraint
		}
		ref := &all[len(all)-1]
		ref.Columns = append(ref.Columns, f.text("column_name"))
		ref.Referenced = append(ref.Referenced, f.text("target_column"))
	})
	return all, r.err
}
