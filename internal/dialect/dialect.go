// Package dialect hides how GoogleSQL and PostgreSQL databases differ in
// spelling names and parameters.
package dialect

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/grpc/codes"
)

// Dialect is a database's SQL dialect. It converts to and from
// [databasepb.DatabaseDialect], which is what public APIs take.
type Dialect databasepb.DatabaseDialect

// The dialects. Anything but PostgreSQL behaves as GoogleSQL.
const (
	GoogleSQL  = Dialect(databasepb.DatabaseDialect_GOOGLE_STANDARD_SQL)
	PostgreSQL = Dialect(databasepb.DatabaseDialect_POSTGRESQL)
)

// Of asks a database for its dialect. It needs only the right to read.
func Of(ctx context.Context, client *spanner.Client) (Dialect, error) {
	d := GoogleSQL
	stmt := spanner.NewStatement("SELECT option_value FROM information_schema.database_options WHERE option_name = 'database_dialect'")
	err := client.Single().QueryWithOptions(ctx, stmt, spanner.QueryOptions{RequestTag: "spez-catalog"}).Do(func(r *spanner.Row) error {
		var name string
		err := r.Column(0, &name)
		if name == "POSTGRESQL" {
			d = PostgreSQL
		} else if err == nil && name != "GOOGLE_STANDARD_SQL" {
			err = fmt.Errorf("this release does not know its dialect, %q: upgrade Spez", name)
		}
		return err
	})
	if spanner.ErrCode(err) == codes.NotFound {
		return 0, fmt.Errorf("database %s does not exist: create it, or correct projectId, instanceName or dbName: %w", client.DatabaseName(), err)
	} else if err != nil {
		return 0, fmt.Errorf("open database %s: %w", client.DatabaseName(), err)
	}
	return d, nil
}

// Pick returns the spelling that belongs to d.
func (d Dialect) Pick(googleSQL, postgreSQL string) string {
	if d == PostgreSQL {
		return postgreSQL
	}
	return googleSQL
}

var backticks = strings.NewReplacer(`\`, `\\`, "`", "\\`", "\n", `\n`, "\r", `\r`)

// Quote quotes a name, and each part of schema.name on its own.
func (d Dialect) Quote(name string) string {
	parts := strings.Split(name, ".")
	for i, p := range parts {
		if d == PostgreSQL {
			parts[i] = `"` + strings.ReplaceAll(p, `"`, `""`) + `"`
		} else {
			parts[i] = "`" + backticks.Replace(p) + "`"
		}
	}
	return strings.Join(parts, ".")
}

// Statement binds args to the parameters @p1, @p2 and so on in sql, and
// respells those for PostgreSQL.
func (d Dialect) Statement(sql string, args ...any) spanner.Statement {
	if d == PostgreSQL {
		sql = strings.ReplaceAll(sql, "@p", "$")
	}
	stmt := spanner.NewStatement(sql)
	for i, arg := range args {
		stmt.Params["p"+strconv.Itoa(i+1)] = arg
	}
	return stmt
}

// DefaultSchema is the information schema's name for the unnamed schema.
func (d Dialect) DefaultSchema() string { return d.Pick("", "public") }

// StreamFunction returns the quoted name of the function that reads a change stream, whose key ranges may be mutable.
func (d Dialect) StreamFunction(stream string, mutable bool) string {
	if mutable {
		return d.Quote(d.Pick("READ_", "spanner.read_proto_bytes_") + stream)
	}
	return d.Quote(d.Pick("READ_", "spanner.read_json_") + stream)
}
