// Readmodel keeps a copy of the fleet of "spez simulate", with a count of each
// device's changes that stays exact through crashes and repeated events. It works
// the same from Pub/Sub and from a queue, in a GoogleSQL database.
//
//	go run ./examples/readmodel -database projects/P/instances/I/databases/D [-queue]
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"cloud.google.com/go/pubsub/v2"
	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"

	"github.com/spez/spez/consumer"
	"github.com/spez/spez/event"
)

const modelDDL = `CREATE TABLE IF NOT EXISTS DeviceModel (
	Device INT64 NOT NULL, Temperature FLOAT64 NOT NULL, Status STRING(MAX) NOT NULL,
	Changes INT64 NOT NULL, AsOf TIMESTAMP NOT NULL, Deleted BOOL NOT NULL,
) PRIMARY KEY (Device)`

// Report is a row of the fleet's table.
type Report struct {
	Device      int64
	Temperature float64
	Status      string
}

// Model is a row of DeviceModel. A deleted device keeps its row, or a late event
// would bring it back.
type Model struct {
	Report
	Changes int64
	AsOf    time.Time
	Deleted bool
}

func main() {
	project := flag.String("project", os.Getenv("GOOGLE_CLOUD_PROJECT"), "Google Cloud project")
	name := flag.String("database", "", "full name of the database")
	fromQueue := flag.Bool("queue", false, "read the queue spez_fleet_queue, not the topic spez_fleet")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx, *project, *name, *fromQueue); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, project, name string, fromQueue bool) error {
	db, err := spanner.NewClient(ctx, name)
	if err != nil {
		return err
	}
	defer db.Close()
	if err := createTables(ctx, db); err != nil {
		return err
	}
	source := consumer.Queue(db, "spez_fleet_queue")
	if !fromQueue {
		client, err := pubsub.NewClient(ctx, project)
		if err != nil {
			return err
		}
		defer client.Close()
		if err := consumer.CreateSubscription(ctx, client, consumer.SubscriptionConfig{Name: "readmodel", Topic: "spez_fleet"}); err != nil {
			return err
		}
		source = consumer.Subscription(client, "readmodel")
	}
	c, err := consumer.New(consumer.Config{Source: source, Concurrency: 2, LeaseDuration: 2 * time.Second})
	if err != nil {
		return err
	}
	return c.Run(ctx, consumer.Typed(func(ctx context.Context, e *consumer.Event, r Report) error {
		return consumer.ExactlyOnce(ctx, db, e, func(ctx context.Context, tx *spanner.ReadWriteTransaction) error {
			return apply(ctx, tx, e, r)
		})
	}))
}

func apply(ctx context.Context, tx *spanner.ReadWriteTransaction, e *consumer.Event, r Report) error {
	var m Model
	row, err := tx.ReadRow(ctx, "DeviceModel", spanner.Key{r.Device}, []string{"Device", "Temperature", "Status", "Changes", "AsOf", "Deleted"})
	if err == nil {
		err = row.ToStruct(&m)
	}
	if err != nil && !errors.Is(err, spanner.ErrRowNotFound) {
		return err
	}
	m.Changes++
	// After a poller's crash, Pub/Sub can bring an older change after a newer one.
	if !e.CommitTime.Before(m.AsOf) {
		m.Report, m.AsOf, m.Deleted = r, e.CommitTime, e.Op == event.Delete
	}
	write, err := spanner.InsertOrUpdateStruct("DeviceModel", m)
	if err != nil {
		return err
	}
	return tx.BufferWrite([]*spanner.Mutation{write})
}

// createTables does what a real service would leave to its migrations.
func createTables(ctx context.Context, db *spanner.Client) error {
	if _, err := db.Single().ReadRow(ctx, "DeviceModel", spanner.Key{-1}, []string{"Device"}); errors.Is(err, spanner.ErrRowNotFound) {
		return nil // the table answered, so it is there
	}
	admin, err := database.NewDatabaseAdminClient(ctx)
	if err != nil {
		return err
	}
	defer admin.Close()
	statements := append(consumer.DDL(databasepb.DatabaseDialect_GOOGLE_STANDARD_SQL), modelDDL)
	op, err := admin.UpdateDatabaseDdl(ctx, &databasepb.UpdateDatabaseDdlRequest{Database: db.DatabaseName(), Statements: statements})
	if err != nil {
		return err
	}
	return op.Wait(ctx)
}
