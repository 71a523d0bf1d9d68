package queue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"

	"github.com/spez/spez/internal/ddl"
	"github.com/spez/spez/internal/dialect"
)

// UpgradeDDL returns the statements that follow those of [DDL], for a migration tool. They add a place for each
// message's errors and worker, a table of finished jobs, and a constraint that refuses an INSERT which would never
// be delivered. They fail if they are repeated. Call [Create] afterwards, which then only tells the receivers.
func UpgradeDDL(d databasepb.DatabaseDialect, name string) ([]string, error) {
	t, err := tableFor(name)
	if err != nil {
		return nil, err
	}
	return t.upgradeDDL(dialect.Dialect(d), nil), nil
}

// deliverable holds for every row that Spez writes. One for which it does not is in no index, so no receiver would see it.
const deliverable = "message_key = '' OR (state IS NOT NULL AND shard IS NOT NULL AND due_at IS NOT NULL AND seq IS NOT NULL AND " + formatColumn + " IS NOT NULL)"

// upgradeDDL leaves out what has been found. The first release can use the table as it leaves it.
func (t table) upgradeDDL(d dialect.Dialect, found []string) (statements []string) {
	alter, text := "ALTER TABLE "+d.Quote(t.name)+" ADD ", d.Pick("STRING(MAX)", "text")
	add := func(name, statement string) {
		if !slices.Contains(found, name) {
			statements = append(statements, statement)
		}
	}
	add("worker", alter+"COLUMN worker "+text)
	add("errors", alter+"COLUMN errors "+text)
	columns := ""
	for _, c := range append(slices.Clone(columnTypes), [3]string{"errors", text, text}, [3]string{"worker", text, text}) {
		if slices.Contains(finishedColumns, c[0]) {
			columns += "\n  " + c[0] + " " + d.Pick(c[1], c[2]) + ","
		}
	}
	add("expires_at", "CREATE TABLE "+d.Quote(t.finished)+" ("+columns+d.Pick(
		"\n  expires_at TIMESTAMP\n) PRIMARY KEY (key_hash, message_key), ROW DELETION POLICY (OLDER_THAN(expires_at, INTERVAL 0 DAY))",
		"\n  expires_at timestamptz,\n  PRIMARY KEY (key_hash, message_key)\n) TTL INTERVAL '0 days' ON expires_at"))
	add(t.guard, fmt.Sprintf("%sCONSTRAINT %s CHECK (%s)", alter, d.Quote(t.guard), deliverable))
	return statements
}

func (q *Queue) upgrade(ctx context.Context, admin *database.DatabaseAdminClient) error {
	if c, err := q.readControls(ctx, singleReads{q.client}); err != nil || c.upgraded {
		return err
	}
	d, err := q.dialect(ctx)
	if err != nil {
		return err
	}
	// A rival may make a statement fail, so only a try that gains nothing is the end.
	for left, failure := -1, error(nil); ; {
		columns, err1 := q.namesOf(ctx, d, "column_name", "columns", q.table.name)
		finished, err2 := q.namesOf(ctx, d, "column_name", "columns", q.table.finished)
		constraints, err3 := q.namesOf(ctx, d, "constraint_name", "table_constraints", q.table.name)
		if err := cmp.Or(err1, err2, err3); err != nil {
			return err
		} else if len(finished) > 0 && (!slices.Contains(finished, formatColumn) || !slices.Contains(finished, "expires_at")) {
			return fmt.Errorf("%w: %s is some other table, so rename it", ErrFormat, q.table.finished)
		}
		statements := q.table.upgradeDDL(d, slices.Concat(columns, constraints, slices.DeleteFunc(finished, func(c string) bool { return c != "expires_at" })))
		if len(statements) == 0 {
			break
		} else if admin == nil {
			return grpcstatus.Error(codes.PermissionDenied, "no admin client was given")
		} else if len(statements) == left {
			if buried, err := q.buryStrays(ctx, d); err != nil || buried == 0 {
				return cmp.Or(failure, err, errors.New("the schema does not show what was added to it"))
			}
		}
		if left, failure = len(statements), ddl.Apply(ctx, admin, q.client.DatabaseName(), statements); grpcstatus.Code(failure) == codes.PermissionDenied {
			return failure
		}
	}
	return q.transact(ctx, "control", func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
		return q.editControls(ctx, tx, func(c *controls) { c.upgraded = true })
	})
}

// buryStrays makes dead letters of the rows that were inserted by hand and never delivered, which the constraint would refuse.
// They may be old, so whether they still run is for a person to say.
func (q *Queue) buryStrays(ctx context.Context, d dialect.Dialect) (n int, err error) {
	stmt := d.Statement("SELECT key_hash, message_key FROM " + d.Quote(q.table.name) + " WHERE NOT (" + deliverable + ")")
	err = q.client.Single().QueryWithOptions(ctx, stmt, spanner.QueryOptions{RequestTag: "spez-queue-check"}).Do(func(src *spanner.Row) error {
		stray, err := decodeRow(src, []string{"key_hash", "message_key"})
		if err != nil {
			return err
		}
		n++
		return q.transact(ctx, "dead", func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			return q.table.bury(ctx, tx, spanner.Key{stray.hash, stray.key})
		})
	})
	if n > 0 {
		q.log.WarnContext(ctx, "rows that were inserted by hand had never been delivered, and are now dead letters", "rows", n)
	}
	return n, err
}

func (t table) bury(ctx context.Context, tx *spanner.ReadWriteTransaction, stray spanner.Key) error {
	found, err := t.read(ctx, tx, stray, append([]string{"key_hash"}, messageColumns...), spanner.ReadOptions{})
	if err != nil || len(found) == 0 {
		return err
	}
	m := adopt(found[0], never)
	others, err := t.get(ctx, tx, []*row{m}, fenceColumns, spanner.ReadOptions{})
	if others[m.key] != nil && found[0].hash != keyHash(m.key) {
		m.key = randomKey()
	}
	m.seq = reserveSeq(1)
	death := t.insertDead(m, "it was inserted by hand, and never delivered: use the statement of `spez queue sql`")
	return cmp.Or(err, tx.BufferWrite(slices.Concat([]*spanner.Mutation{spanner.Delete(t.name, stray)}, t.inserts([]*row{m}), []*spanner.Mutation{death})))
}
