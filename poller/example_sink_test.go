package poller_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log"
	"os"
	"path/filepath"

	"github.com/spez/spez/poller"
	"github.com/spez/spez/schemastore"
	"github.com/spez/spez/schemastore/pubsubschemas"
)

// folderSink keeps each event in a file that is named by its ID, so a repeat does no harm.
type folderSink struct {
	dir     string
	schemas *schemastore.Store
}

func (s folderSink) Send(ctx context.Context, b poller.Batch) error {
	if err := s.schemas.Put(ctx, b.Schema); err != nil {
		return err
	}
	for _, e := range b.Events {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(s.dir, e.ID), e.Data, 0o600); err != nil {
			return err
		}
	}
	return nil
}

func (s folderSink) Describe(string) poller.Destination {
	return poller.Destination{
		Name:          "file://" + s.dir,
		MaxEventBytes: 1 << 20,
		Lasting:       func(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) },
	}
}

// A sink of your own describes its destination and stores its schemas. Wrap adds to any
// sink without hiding what it can do.
func ExampleDescriber() {
	ctx := context.Background()
	env := shop(ctx)
	defer env.Close()
	dir, err := os.MkdirTemp("", "events")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)

	sink := folderSink{dir: dir, schemas: pubsubschemas.New(env.Schemas, env.Project)}
	logged := poller.Wrap(sink, func(ctx context.Context, b poller.Batch, next func(context.Context) error) error {
		err := next(ctx)
		fmt.Println(len(b.Events), "event of", b.Schema.Table(), "gave", err)
		return err
	})
	p, err := poller.New(poller.Config{Source: env.Spanner, Sink: logged, Tables: []poller.Table{{Name: "Orders"}}, Once: true})
	if err != nil {
		log.Fatal(err)
	}
	if err := p.Run(ctx); err != nil {
		log.Fatal(err)
	}
	// Output: 1 event of Orders gave <nil>
}
