package store

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/spez/spez/internal/dialect"
)

// A format's version is in the name of a column, so that DDL alone records it. Every send writes that column and
// every claim reads it: once a later format has dropped it, this release can do neither, at no cost in round trips.
const (
	formatPrefix = "spez_format_"
	format       = 2
	formatColumn = formatPrefix + "2"
	// senderColumn is written by every sender, and so stays for as long as the statement of [SQL] must work.
	senderColumn = formatPrefix + "1"
)

const commitTime = "TIMESTAMP OPTIONS (allow_commit_timestamp=true)"

// column has its type in GoogleSQL.
type column struct{ name, kind string }

var postgreSQLTypes = strings.NewReplacer(commitTime, "spanner.commit_timestamp", "TIMESTAMP", "timestamptz",
	"INT64", "bigint", "BOOL", "boolean", "BYTES(MAX)", "bytea", "STRING(MAX)", "text", "STRING", "varchar")

func (c column) ddl(d dialect.Dialect) string {
	return c.name + " " + d.Pick(c.kind, postgreSQLTypes.Replace(c.kind))
}

// All but the key may be NULL, since the table also holds rows that are no messages.
var (
	firstColumns = []column{
		{"key_hash", "INT64 NOT NULL"}, // spreads sequential keys
		{"message_key", "STRING(1024) NOT NULL"},
		{"payload", "BYTES(MAX)"},
		{"attributes", "STRING(MAX)"}, // a JSON object
		{"size", "INT64"},             // lets a claim budget bytes before it reads them
		{"sent_at", commitTime},
		{"seq", "INT64"}, // orders the messages of one commit
		{"group_key", "STRING(1024)"},
		{"group_id", "STRING(32)"}, // a hash of group_key, and NULL once dead
		{"is_head", "BOOL"},
		{"state", "STRING(16)"},
		{"shard", "INT64"},
		{"due_at", "TIMESTAMP"},
		{"changed_at", commitTime},
		{"attempts", "INT64"},
		{"claim", "INT64"}, // the fencing token
		{"last_error", "STRING(MAX)"},
		{"last_claim_at", commitTime}, // see Store.Watch
		{senderColumn, "BOOL"},
	}
	// addedColumns are those that a queue of an earlier release may lack.
	addedColumns = []column{
		{"worker", "STRING(MAX)"}, {"errors", "STRING(MAX)"},
		{"cron", "STRING(MAX)"}, {"time_zone", "STRING(MAX)"}, {"missed", "STRING(MAX)"}, {"next_tick", "TIMESTAMP"},
		{"fired_at", "TIMESTAMP"}, {"superseded", "STRING(MAX)"},
		{"progress", "STRING(MAX)"}, {"tenant", "STRING(MAX)"},
		{"group_version", "INT64"}, // changes with each write of is_head, so that a replay notices
		{"dying", "BOOL"},          // its attempts are over, and only its kind's hook has yet to succeed
		{"is_run", "BOOL"},
		{"first_sent_at", "TIMESTAMP"}, // set by the first redrive
		{formatColumn, "BOOL"},
	}
	addedFinishedColumns = []column{{"result", "BYTES(MAX)"}, {"outcome", "STRING(16)"}}
	workerColumns        = []column{
		{"id", "INT64 NOT NULL"}, {"name", "STRING(MAX)"},
		{"kinds", "STRING(MAX)"}, // a JSON array, or null for all
		{"idle", "BOOL"}, {"shares_looks", "BOOL"}, {"started_at", "TIMESTAMP"}, {"seen_at", commitTime}, expiry,
	}
	finishedColumns = []string{
		"key_hash", "message_key", "payload", "attributes", "size", "group_key", "sent_at", "changed_at",
		"attempts", "errors", "worker", senderColumn,
	}
	controlsColumns = []column{
		{"scope", "STRING(MAX) NOT NULL"}, // see Controls.Scope
		{"paused_at", "TIMESTAMP"}, {"keep_nanoseconds", "INT64"}, {"in_flight", "INT64"},
		{"rate", "INT64"}, {"rate_nanoseconds", "INT64"}, {"rate_spent_until", "TIMESTAMP"}, expiry,
	}
	floorColumns = []column{
		{"state_or_group", "STRING(MAX) NOT NULL"}, {"shard", "INT64 NOT NULL"}, {"floor_at", "TIMESTAMP"}, expiry,
	}
	expiry = column{"expires_at", "TIMESTAMP"}
)

func namesOf(columns []column) (names []string) {
	for _, c := range columns {
		names = append(names, c.name)
	}
	return names
}

// deliverable holds for every row that Spez writes. Any other is in no index, so no receiver would see it.
const deliverable = "message_key = '' OR (state IS NOT NULL AND shard IS NOT NULL AND due_at IS NOT NULL AND " +
	"seq IS NOT NULL AND " + senderColumn + " IS NOT NULL)"

// Tables holds the names under which a queue is stored, each with its schema.
type Tables struct {
	name, schema                          string
	messages, finished, controls, floors  string
	workers, byState, byGroup, constraint string
	runs, steps                           string
}

// A name has room for Spanner's longest table name followed by "_queue".
var validName = regexp.MustCompile(`^(?:([A-Za-z]\w{0,127})\.)?([A-Za-z]\w{0,133})$`)

// TablesOf checks a queue's name.
func TablesOf(name string) (Tables, error) {
	m := validName.FindStringSubmatch(name)
	if m == nil {
		return Tables{}, fmt.Errorf("invalid queue name %.150q: use a letter followed by up to 133 letters, "+
			"digits and underscores, as in jobs or sales.jobs", name)
	}
	with := func(suffix string) string { return strings.TrimSuffix(name, m[2]) + identifier(m[2]+suffix) }
	return Tables{
		name: name, schema: m[1], messages: with(""), byState: with("_by_state"), byGroup: with("_by_group"),
		finished: with("_spez_finished"), controls: with("_spez_controls"), floors: with("_spez_floors"),
		workers: with("_spez_workers"), runs: with("_spez_runs"), steps: with("_spez_steps"),
		constraint: identifier(strings.ReplaceAll(name, ".", "__") + "_use_spez_queue_sql"),
	}, nil
}

const maxIdentifier = 63

// identifier fits name into PostgreSQL's limit. It does so in both dialects, so that a send need not know which.
func identifier(name string) string {
	if len(name) <= maxIdentifier {
		return name
	}
	sum := sha256.Sum256([]byte(strings.ToLower(name)))
	return fmt.Sprintf("%s_%x", name[:46], sum[:8])
}

func (t Tables) unqualified(name string) string { return strings.TrimPrefix(name, t.schema+".") }

// DDL returns the whole schema. Each statement is safe to repeat.
func (t Tables) DDL(d dialect.Dialect) []string {
	index := func(name, keys, stored string) string {
		first, _, _ := strings.Cut(keys, ",")
		return fmt.Sprintf(d.Pick("CREATE NULL_FILTERED INDEX IF NOT EXISTS %[1]s ON %[3]s (%[4]s) STORING (%[5]s)",
			"CREATE INDEX IF NOT EXISTS %[2]s ON %[3]s (%[4]s) INCLUDE (%[5]s) WHERE %[6]s IS NOT NULL"),
			d.Quote(name), d.Quote(t.unqualified(name)), d.Quote(t.messages), keys, stored, first)
	}
	all := slices.Concat(firstColumns, addedColumns)
	finished := slices.DeleteFunc(slices.Clone(all), func(c column) bool {
		return !slices.Contains(finishedColumns, c.name)
	})
	mark := []column{{formatColumn, "BOOL"}} // by which a feed of all tables knows them for Spez's own
	return []string{
		createTable(d, t.messages, 2, all, t.constraintDDL(d)),
		index(t.byState, "state, shard, due_at, changed_at, seq", "sent_at, size, group_id, is_head, attempts"),
		index(t.byGroup, "group_id, sent_at, seq", "size"),
		createTable(d, t.finished, 2, slices.Concat(finished, addedFinishedColumns, []column{expiry})),
		createTable(d, t.workers, 1, slices.Concat(workerColumns, mark)),
		createTable(d, t.runs, 2, runColumns),
		createTable(d, t.steps, 4, stepColumns) + interleavedIn(d, t.runs),
		createTable(d, t.controls, 1, slices.Concat(controlsColumns, mark)),
		createTable(d, t.floors, 2, slices.Concat(floorColumns, mark)),
	}
}

// UpgradeDDL returns what a queue of an earlier release may lack. Each statement is safe to repeat.
func (t Tables) UpgradeDDL(d dialect.Dialect) (statements []string) {
	add := func(table string, columns []column) {
		for _, c := range columns {
			statements = append(statements, "ALTER TABLE "+d.Quote(table)+" ADD COLUMN IF NOT EXISTS "+c.ddl(d))
		}
	}
	add(t.messages, addedColumns)
	created := t.DDL(d)[1:]
	last := len(created) - 1 // by which [Store.Check] knows that the schema is whole
	statements = append(statements, created[:last]...)
	add(t.finished, addedFinishedColumns)
	return append(statements, created[last])
}

func (t Tables) constraintDDL(d dialect.Dialect) string {
	return fmt.Sprintf("CONSTRAINT %s CHECK (%s)", d.Quote(t.constraint), deliverable)
}

// createTable makes a key of the leading columns. Spanner deletes the rows of a table that has an expiry.
func createTable(d dialect.Dialect, name string, keyColumns int, columns []column, constraints ...string) string {
	var lines []string
	for _, c := range columns {
		lines = append(lines, c.ddl(d))
	}
	key := "PRIMARY KEY (" + strings.Join(namesOf(columns[:keyColumns]), ", ") + ")"
	end := d.Pick("\n) "+key, ",\n  "+key+"\n)")
	if slices.Contains(columns, expiry) {
		end += d.Pick(", ROW DELETION POLICY (OLDER_THAN(expires_at, INTERVAL 0 DAY))",
			" TTL INTERVAL '0 days' ON expires_at")
	}
	return "CREATE TABLE IF NOT EXISTS " + d.Quote(name) + " (\n  " +
		strings.Join(append(lines, constraints...), ",\n  ") + end
}

// SQL returns the INSERT by which any program sends a message. The flags add parameters.
func (t Tables) SQL(d dialect.Dialect, group, attributes, deliverAt bool) string {
	n := 0
	parameter := func(name, kind string) string {
		n++
		pgType := map[string]string{"STRING": "text", "BYTES": "bytea", "TIMESTAMP": "timestamptz"}[kind]
		return d.Pick(fmt.Sprintf("CAST(@%s AS %s)", name, kind), fmt.Sprintf("$%d::%s", n, pgType))
	}
	var columns, values []string
	set := func(column, value string) {
		columns = append(columns, column)
		values = append(values, value)
	}
	fingerprint := d.Pick("FARM_FINGERPRINT", "spanner.farm_fingerprint")
	key, payload := parameter("key", "STRING"), parameter("payload", "BYTES")
	set("key_hash, message_key, payload", fmt.Sprintf("%s(%s), %[2]s, %s", fingerprint, key, payload))
	set("state, seq", "'_incoming', 0")
	set("changed_at, "+senderColumn, d.Pick("PENDING_COMMIT_TIMESTAMP", "spanner.pending_commit_timestamp")+"(), TRUE")
	if group { // it stays in one shard, where it is in commit order
		name := parameter("group_key", "STRING")
		set("group_key", name)
		key = fmt.Sprintf("COALESCE(NULLIF(%s, ''), %s)", name, key)
	}
	set("shard", fmt.Sprintf("%s(%s) & %d", fingerprint, key, shards-1))
	size := "COALESCE(LENGTH(" + payload + "), 0)"
	if attributes {
		text := parameter("attributes", "STRING")
		set("attributes", text)
		size += " + COALESCE(LENGTH(" + text + "), 0)"
	}
	due := d.Pick("TIMESTAMP '1970-01-01T00:00:00Z'", "'1970-01-01T00:00:00Z'::timestamptz")
	if deliverAt {
		due = fmt.Sprintf("GREATEST(COALESCE(%s, %s), %[2]s)", parameter("deliver_at", "TIMESTAMP"), due)
	}
	set("size, due_at", size+", "+due)
	return fmt.Sprintf("INSERT INTO %s (%s) VALUES (%s)",
		d.Quote(t.messages), strings.Join(columns, ", "), strings.Join(values, ", "))
}
