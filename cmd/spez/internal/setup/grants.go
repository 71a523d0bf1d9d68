package setup

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/grpc/codes"

	"github.com/spez/spez/cmd/spez/internal/clients"
	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/queue"
	"github.com/spez/spez/schemastore/spannerschemas"
)

// withoutDatabaseRole returns a Config whose clients use the account's own rights.
// The role cannot be granted tables before they exist, and the information schema
// hides from it what it has not been granted. An account that may open the source
// only as the role goes on doing so.
func (c Config) withoutDatabaseRole(ctx context.Context) (_ Config, closeClients func()) {
	if c.Settings.DatabaseRole == "" {
		return c, func() {}
	}
	settings := *c.Settings
	settings.DatabaseRole = ""
	own := clients.New(ctx, &settings)
	if _, err := dialectOf(ctx, own.Source); spanner.ErrCode(err) != codes.PermissionDenied {
		c.Clients = own
	}
	return c, own.Close
}

// stateUsesRole reports whether the state and the queues are reached as the database role.
func (p *planner) stateUsesRole() bool {
	return p.Settings.DatabaseRole != "" && p.Settings.StateDatabase == ""
}

// databaseRole creates the role and grants it what `spez run` needs. It is only
// ever printed, like every grant.
func (p *planner) databaseRole() (Step, error) {
	d, role := p.sourceDialect, p.sourceDialect.Quote(p.Settings.DatabaseRole)
	var statements, schemas []string
	grant := func(privileges, object string) {
		statements = append(statements, fmt.Sprintf("GRANT %s ON %s TO %s%s", privileges, object, d.Pick("ROLE ", ""), role))
	}
	grantTables := func(privileges string, tables ...string) {
		for i, table := range tables {
			table = p.spelling.of(strings.TrimPrefix(table, d.DefaultSchema()+"."))
			if schema, _, named := strings.Cut(table, "."); named && !slices.Contains(schemas, schema) {
				schemas = append(schemas, schema)
				grant("USAGE", "SCHEMA "+d.Quote(schema))
			}
			tables[i] = d.Quote(table)
		}
		grant(privileges, "TABLE "+strings.Join(tables, ", "))
	}

	if len(p.tables) > 0 {
		grantTables("SELECT", slices.Clone(p.tables)...)
	}
	if p.Settings.ChangeStream != "" {
		stream := p.spelling.of(p.Settings.ChangeStream)
		grant("SELECT", "CHANGE STREAM "+d.Quote(stream))
		grant("EXECUTE", d.Pick("TABLE FUNCTION ", "FUNCTION ")+d.StreamFunction(stream, p.mutable))
	}
	if p.stateUsesRole() {
		own, queues := poller.DDL(databasepb.DatabaseDialect(d)), feed.Queues(p.Settings.Tables)
		for _, name := range queues {
			ddl, err := queue.DDL(databasepb.DatabaseDialect(d), name)
			if err != nil {
				return Step{}, err
			}
			own = append(own, ddl...)
		}
		grantTables("SELECT, INSERT, UPDATE, DELETE", createdTables(own)...)
		if len(queues) > 0 {
			grantTables("SELECT, INSERT, UPDATE", spannerschemas.Table)
		}
	}
	return Step{
		What:     "database role " + p.Settings.DatabaseRole + ". Leave out the first command if it exists.",
		Commands: slices.Concat(p.source.update([]string{"CREATE ROLE " + role}), p.source.update(statements)),
	}, nil
}

var (
	createTable = regexp.MustCompile(`^CREATE TABLE IF NOT EXISTS (\S+)`)
	unquote     = strings.NewReplacer("`", "", `"`, "")
)

// createdTables returns the tables that Spez's own DDL creates. Taking them from
// there keeps the grants in step with it, and a queue's table may not have the queue's name.
func createdTables(statements []string) (tables []string) {
	for _, s := range statements {
		if m := createTable.FindStringSubmatch(s); m != nil {
			tables = append(tables, unquote.Replace(m[1]))
		}
	}
	return tables
}

// spelling holds the source's names of tables and change streams, by their lower
// case. Settings may use any case, and a GRANT may not.
type spelling map[string]string

func (s spelling) of(name string) string { return cmp.Or(s[strings.ToLower(name)], name) }

// lookForGrants reads the spelling, and whether the change stream has mutable key ranges,
// whose read function has another name.
func (p *planner) lookForGrants(ctx context.Context) error {
	client, err := p.Clients.Source()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, lookTimeout)
	defer cancel()
	p.spelling = spelling{}
	names := spanner.NewStatement("SELECT table_schema, table_name FROM information_schema.tables UNION ALL " +
		"SELECT change_stream_schema, change_stream_name FROM information_schema.change_streams")
	err = client.Single().Query(ctx, names).Do(func(row *spanner.Row) error {
		var schema, name string
		err := row.Columns(&schema, &name)
		if schema != p.sourceDialect.DefaultSchema() {
			name = schema + "." + name
		}
		p.spelling[strings.ToLower(name)] = name
		return err
	})
	if err != nil {
		return err
	}
	options := p.sourceDialect.Statement("SELECT option_name, option_value "+
		"FROM information_schema.change_stream_options WHERE lower(change_stream_name) = @p1",
		strings.ToLower(p.Settings.ChangeStream))
	return client.Single().Query(ctx, options).Do(func(row *spanner.Row) error {
		p.mutable = p.mutable || strings.EqualFold(row.ColumnValue(1).GetStringValue(), "MUTABLE_KEY_RANGE")
		return nil
	})
}
