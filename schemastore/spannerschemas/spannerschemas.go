// Package spannerschemas keeps schemas in a table, beside the queues whose
// events name them.
package spannerschemas

import (
	"context"
	"errors"
	"fmt"

	"cloud.google.com/go/spanner"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/grpc/codes"

	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/schemastore"
)

// Table is the name of the table. Each definition carries its own version.
const Table = "spez_schemas"

const tag = "spez-schema"

// DDL returns the statements that create the table. They are safe to repeat.
func DDL(d databasepb.DatabaseDialect) []string {
	return []string{dialect.Dialect(d).Pick(
		"CREATE TABLE IF NOT EXISTS "+Table+" (\n  name STRING(64) NOT NULL,\n  definition STRING(MAX) NOT NULL\n) PRIMARY KEY (name)",
		"CREATE TABLE IF NOT EXISTS "+Table+" (\n  name varchar(64) NOT NULL,\n  definition text NOT NULL,\n  PRIMARY KEY (name)\n)",
	)}
}

// New returns the store of a database's schemas.
func New(client *spanner.Client) *schemastore.Store {
	return schemastore.New(backend{client})
}

type backend struct{ client *spanner.Client }

func (b backend) Save(ctx context.Context, name, text string) error {
	// The name fixes the text, so writing it twice does no harm.
	m := spanner.InsertOrUpdate(Table, []string{"name", "definition"}, []any{name, text})
	_, err := b.client.Apply(ctx, []*spanner.Mutation{m}, spanner.TransactionTag(tag))
	return b.explain(err)
}

func (b backend) Load(ctx context.Context, name string) (text string, err error) {
	row, err := b.client.Single().ReadRowWithOptions(ctx, Table, spanner.Key{name}, []string{"definition"}, &spanner.ReadOptions{RequestTag: tag})
	if errors.Is(err, spanner.ErrRowNotFound) {
		return "", fmt.Errorf("%w in table %s", schemastore.ErrNotFound, Table)
	}
	if err != nil {
		return "", b.explain(err)
	}
	err = row.Column(0, &text)
	return text, err
}

func (b backend) explain(err error) error {
	if spanner.ErrCode(err) == codes.NotFound {
		return fmt.Errorf("%s needs the table %s, which spez setup creates: %w", b.client.DatabaseName(), Table, err)
	}
	return err
}
