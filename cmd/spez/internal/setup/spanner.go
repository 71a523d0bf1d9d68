package setup

import (
	"context"
	"fmt"
	"strings"
	"time"

	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"github.com/googleapis/gax-go/v2"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/dialect"
)

// db is a database's full name, projects/P/instances/I/databases/D.
type db string

func (d db) id() string { return strings.Split(string(d), "/")[5] }

func (d db) project() string { return strings.Split(string(d), "/")[1] }

// gcloud returns a `gcloud spanner databases` command on d.
func (d db) gcloud(verb string, flags ...string) string {
	parts := strings.Split(string(d), "/")
	return "gcloud spanner databases " + verb + " " + Command(append([]string{d.id(), "--instance=" + parts[3], "--project=" + parts[1]}, flags...)...)
}

func (d db) update(statements []string) []string {
	return []string{d.gcloud("ddl update") + " --ddl=" + Command("\n"+strings.Join(statements, ";\n"))}
}

// create makes an empty GoogleSQL database, unless there is one of that name.
func (d db) create(ctx context.Context, admin *database.DatabaseAdminClient) error {
	instance, _, _ := strings.Cut(string(d), "/databases/")
	op, err := admin.CreateDatabase(ctx, &databasepb.CreateDatabaseRequest{Parent: instance, CreateStatement: "CREATE DATABASE " + dialect.GoogleSQL.Quote(d.id())})
	if err == nil {
		_, err = op.Wait(ctx)
	}
	switch status.Code(err) {
	case codes.AlreadyExists:
		return d.await(ctx, admin)
	case codes.NotFound:
		return fmt.Errorf("%s does not exist: check instanceName, or create it with `gcloud spanner instances create`: %w", instance, err)
	case codes.PermissionDenied:
		return fmt.Errorf("creating a database needs roles/spanner.databaseAdmin on %s: %w", instance, err)
	}
	return err
}

// await waits for a database that a rival setup is still creating.
func (d db) await(ctx context.Context, admin *database.DatabaseAdminClient) error {
	for {
		info, err := admin.GetDatabase(ctx, &databasepb.GetDatabaseRequest{Name: string(d)})
		if err != nil || info.GetState() != databasepb.Database_CREATING {
			return err
		}
		if err := gax.Sleep(ctx, time.Second); err != nil {
			return err
		}
	}
}

// SampleName names the example table where the settings name none.
const SampleName = "spez_poller_table"

// SampleTable is the table of the Java Spez's walk-through, under any name.
func SampleTable(d dialect.Dialect, table, timestampColumn string) string {
	return fmt.Sprintf(d.Pick(
		"CREATE TABLE IF NOT EXISTS %s (\n  ID INT64 NOT NULL,\n  Color STRING(MAX),\n  Name STRING(MAX),\n  %s TIMESTAMP NOT NULL OPTIONS (allow_commit_timestamp=true)\n) PRIMARY KEY (ID)",
		"CREATE TABLE IF NOT EXISTS %s (\n  id bigint PRIMARY KEY,\n  color text,\n  name text,\n  %s spanner.commit_timestamp NOT NULL\n)"),
		d.Quote(table), d.Quote(timestampColumn))
}
