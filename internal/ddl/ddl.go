// Package ddl applies schema statements so that doing it twice, or twice at
// once, is safe.
package ddl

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
)

const attempts = 30

// Apply runs statements on the database of that full name and waits for them.
// Each must be harmless to repeat, as CREATE ... IF NOT EXISTS is: the batch is
// sent again when it meets another schema change or transaction.
func Apply(ctx context.Context, admin *database.DatabaseAdminClient, db string, statements []string) error {
	backoff := gax.Backoff{Initial: 50 * time.Millisecond, Max: 5 * time.Second}
	for attempt := 1; ; attempt++ {
		op, err := admin.UpdateDatabaseDdl(ctx, &databasepb.UpdateDatabaseDdlRequest{Database: db, Statements: statements})
		if err == nil {
			err = op.Wait(ctx)
		}
		switch {
		case err == nil:
			return nil
		case status.Code(err) == codes.PermissionDenied:
			return fmt.Errorf("change the schema of %s, which needs roles/spanner.databaseUser: %w", db, err)
		case !contended(err) || attempt == attempts:
			return fmt.Errorf("change the schema of %s: %w", db, err)
		}
		if err := gax.Sleep(ctx, backoff.Pause()); err != nil {
			return err
		}
	}
}

// contended reports whether err came from a rival and not from the statements.
// Spanner gives both the same code, so only the text tells.
func contended(err error) bool {
	code := status.Code(err)
	return code == codes.Aborted ||
		code == codes.FailedPrecondition && strings.Contains(strings.ToLower(err.Error()), "concurrent")
}
