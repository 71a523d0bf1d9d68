package queue

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"

	"github.com/spez/spez/internal/ddl"
	"github.com/spez/spez/internal/dialect"
)

// The format version is the name of a column, so that DDL alone records it.
// Every send writes that column and every claim reads it: once a later format
// has replaced it, this release can do neither, at no cost in round trips.
const (
	formatPrefix = "spez_format_"
	formatColumn = formatPrefix + "1"
)

// columnTypes lists the columns, with their GoogleSQL and PostgreSQL types.
// All but the key may be NULL, for the sake of the rows that markClaim writes.
var columnTypes = [][3]string{
	{"key_hash", "INT64 NOT NULL", "bigint NOT NULL"}, // spreads sequential keys
	{"message_key", "STRING(1024) NOT NULL", "varchar(1024) NOT NULL"},
	{"payload", "BYTES(MAX)", "bytea"},
	{"attributes", "STRING(MAX)", "text"}, // a JSON object
	{"size", "INT64", "bigint"},           // lets a claim budget bytes before it reads them
	{"sent_at", commitTime, pgCommitTime},
	{"seq", "INT64", "bigint"}, // orders the messages of one commit
	{"group_key", "STRING(1024)", "varchar(1024)"},
	{"group_id", "STRING(32)", "varchar(32)"}, // a hash of group_key; NULL once dead
	{"is_head", "BOOL", "boolean"},            // known to lead its group; false proves nothing
	{"state", "STRING(16)", "varchar(16)"},
	{"shard", "INT64", "bigint"},
	{"due_at", "TIMESTAMP", "timestamptz"}, // its meaning depends on the state
	{"changed_at", commitTime, pgCommitTime},
	{"attempts", "INT64", "bigint"},
	{"claim", "INT64", "bigint"}, // the fencing token
	{"last_error", "STRING(MAX)", "text"},
	{"last_claim_at", commitTime, pgCommitTime}, // see markClaim
	{formatColumn, "BOOL", "boolean"},
}

const (
	commitTime   = "TIMESTAMP OPTIONS (allow_commit_timestamp=true)"
	pgCommitTime = "spanner.commit_timestamp"
)

// table holds the names under which a queue is stored.
type table struct {
	schema                 string // empty for the default one
	finished, guard        string // the table of finished jobs, and the constraint on messages
	name, byState, byGroup string // each after the schema and a dot, if there is one
}

// A name has room for Spanner's longest table name followed by "_queue".
var validName = regexp.MustCompile(`^(?:([A-Za-z]\w{0,127})\.)?([A-Za-z]\w{0,133})$`)

func tableFor(name string) (table, error) {
	m := validName.FindStringSubmatch(name)
	if m == nil {
		return table{}, fmt.Errorf("invalid queue name %.150q: use a letter followed by up to 133 letters, digits and underscores, as in jobs or sales.jobs", name)
	}
	prefix := strings.TrimSuffix(name, m[2])
	return table{
		schema:   m[1],
		name:     prefix + identifier(m[2]),
		byState:  prefix + identifier(m[2]+"_by_state"),
		byGroup:  prefix + identifier(m[2]+"_by_group"),
		finished: prefix + identifier(m[2]+"_spez_finished"),
		guard:    identifier(strings.ReplaceAll(name, ".", "__") + "_use_spez_queue_sql"),
	}, nil
}

// identifier fits name into PostgreSQL's 63 characters. It does so in both
// dialects, so that sending needs no knowledge of the dialect.
func identifier(name string) string {
	if len(name) <= 63 {
		return name
	}
	sum := sha256.Sum256([]byte(strings.ToLower(name)))
	return fmt.Sprintf("%s_%x", name[:46], sum[:8])
}

func (t table) unqualified(name string) string { return strings.TrimPrefix(name, t.schema+".") }

// DDL returns the statements that create a queue, for a migration tool. They
// are safe to repeat. If the name has a schema, that schema must exist. See also [UpgradeDDL].
func DDL(d databasepb.DatabaseDialect, name string) ([]string, error) {
	t, err := tableFor(name)
	if err != nil {
		return nil, err
	}
	return t.ddl(dialect.Dialect(d)), nil
}

func (t table) ddl(d dialect.Dialect) []string {
	var columns []string
	for _, c := range columnTypes {
		columns = append(columns, "\n  "+c[0]+" "+d.Pick(c[1], c[2]))
	}
	const key = "PRIMARY KEY (key_hash, message_key)"
	index := func(name, keys, stored string) string {
		if d == dialect.PostgreSQL {
			first, _, _ := strings.Cut(keys, ",")
			return fmt.Sprintf("CREATE INDEX IF NOT EXISTS %s ON %s (%s) INCLUDE (%s) WHERE %s IS NOT NULL",
				d.Quote(t.unqualified(name)), d.Quote(t.name), keys, stored, first)
		}
		return fmt.Sprintf("CREATE NULL_FILTERED INDEX IF NOT EXISTS %s ON %s (%s) STORING (%s)", d.Quote(name), d.Quote(t.name), keys, stored)
	}
	return []string{
		"CREATE TABLE IF NOT EXISTS " + d.Quote(t.name) + " (" + strings.Join(columns, ",") + d.Pick("\n) "+key, ",\n  "+key+"\n)"),
		index(t.byState, "state, shard, due_at, changed_at, seq", "sent_at, size, group_id, is_head, attempts"),
		index(t.byGroup, "group_id, sent_at, seq", "size"),
	}
}

// Create makes a queue in client's database, and its schema if it names one that is missing.
// It is safe to repeat, to race, and to call while the queue is in use.
//
// It gives a queue that exists the storage of [UpgradeDDL], once, which takes time in proportion
// to its messages. If the caller may not change the schema, it leaves that out and logs a warning.
func Create(ctx context.Context, admin *database.DatabaseAdminClient, client *spanner.Client, name string) error {
	q, err := New(Config{Client: client, Name: name})
	if err != nil {
		return err
	}
	if err = q.Check(ctx); errors.Is(err, ErrNotFound) {
		err = q.create(ctx, admin)
	}
	if err != nil {
		return err
	}
	if err = q.upgrade(ctx, admin); grpcstatus.Code(err) == codes.PermissionDenied {
		q.log.WarnContext(ctx, "the queue works, but keeps no finished jobs, workers or earlier errors until someone who may change its schema runs `spez queue create`", "error", err)
		return nil
	}
	return q.wrap("upgrade", err)
}

func (q *Queue) create(ctx context.Context, admin *database.DatabaseAdminClient) error {
	client := q.client
	d, err := q.dialect(ctx)
	if err != nil {
		return q.wrap("create", err)
	}
	if q.table.schema != "" {
		err := ddl.Apply(ctx, admin, client.DatabaseName(), []string{"CREATE SCHEMA " + d.Quote(q.table.schema)})
		// Creating first and looking afterwards also covers a rival that won.
		if err != nil && !q.hasSchema(ctx, d) {
			return q.wrap("create", err)
		}
	}
	return q.wrap("create", ddl.Apply(ctx, admin, client.DatabaseName(), q.table.ddl(d)))
}

func (q *Queue) hasSchema(ctx context.Context, d dialect.Dialect) bool {
	found, err := q.catalog(ctx, d.Statement("SELECT schema_name FROM information_schema.schemata WHERE schema_name = @p1", q.table.schema))
	return err == nil && len(found) > 0
}

// Check returns nil if the queue exists in a format that this release knows,
// and otherwise [ErrNotFound], [ErrFormat] or Spanner's error.
func (q *Queue) Check(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	d, err := q.dialect(ctx)
	if err != nil {
		return q.wrap("check", err)
	}
	t := q.table
	columns, err := q.namesOf(ctx, d, "column_name", "columns", t.name)
	if err != nil {
		return q.wrap("check", err)
	}
	if err := checkFormat(columns); err != nil {
		return fmt.Errorf("queue %s: %w", q.name, err)
	}
	// A creation that was cut short leaves the table without its indexes.
	for _, index := range []string{t.byState, t.byGroup} {
		opts := &spanner.ReadOptions{Index: index, RequestTag: "spez-queue-check"}
		err := q.client.Single().ReadWithOptions(ctx, t.name, spanner.Key{""}.AsPrefix(), []string{"seq"}, opts).Do(func(*spanner.Row) error { return nil })
		if spanner.ErrCode(err) == codes.NotFound {
			return fmt.Errorf("queue %s: index %s is missing, so %w", q.name, index, ErrNotFound)
		}
		if err != nil {
			return q.wrap("check", err)
		}
	}
	return nil
}

// namesOf returns what a view of the information schema lists for one of the queue's tables.
func (q *Queue) namesOf(ctx context.Context, d dialect.Dialect, column, view, table string) ([]string, error) {
	return q.catalog(ctx, d.Statement("SELECT "+column+" FROM information_schema."+view+" WHERE LOWER(table_schema) = @p1 AND LOWER(table_name) = @p2",
		strings.ToLower(cmp.Or(q.table.schema, d.DefaultSchema())), strings.ToLower(q.table.unqualified(table))))
}

func checkFormat(columns []string) error {
	if len(columns) == 0 {
		return ErrNotFound
	}
	if slices.Contains(columns, formatColumn) {
		return nil
	}
	for _, c := range columns {
		if version, ok := strings.CutPrefix(c, formatPrefix); ok {
			return fmt.Errorf("%w: it has the newer format %s, so upgrade Spez", ErrFormat, version)
		}
	}
	return fmt.Errorf("%w: it is some other table, so choose another name", ErrFormat)
}

func (q *Queue) dialect(ctx context.Context) (dialect.Dialect, error) {
	if d := q.knownDialect.Load(); d != nil {
		return *d, nil
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	d, err := dialect.Of(ctx, q.client)
	if err == nil {
		q.knownDialect.Store(&d)
	}
	return d, err
}

// catalog runs a query that returns names.
func (q *Queue) catalog(ctx context.Context, stmt spanner.Statement) (names []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	err = q.client.Single().QueryWithOptions(ctx, stmt, spanner.QueryOptions{RequestTag: "spez-queue-check"}).Do(func(r *spanner.Row) error {
		names = append(names, "")
		return r.Column(0, &names[len(names)-1])
	})
	return names, err
}
