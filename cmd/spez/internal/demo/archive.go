package demo

import (
	"context"
	"errors"
	"time"

	"google.golang.org/api/iterator"

	"github.com/spez/spez/archiver"
)

const bucket = "shop-archive"

func (d *demo) archive(ctx context.Context) error {
	// The scan is still running, and has the latest orders to deliver.
	newest := d.shop.ledger[d.shop.lastID]
	if err := d.await(ctx, "the scan", func() bool {
		table := fold(d.scanned.changes())
		return len(table) > len(d.shop.ledger) && table[newest.ID] == newest && table[2] == d.shop.ledger[2]
	}); err != nil {
		return err
	}
	want := distinct(d.scanned.changes())
	if err := d.Env.Storage.Bucket(bucket).Create(ctx, d.Env.Project, nil); err != nil {
		return err
	}
	w, err := archiver.New(archiver.Config{
		Storage: d.Env.Storage, Bucket: bucket, PubSub: d.Env.PubSub,
		Subscriptions: []string{"archive"}, RollInterval: time.Second, Logger: quiet,
	})
	if err != nil {
		return err
	}
	d.background(ctx, w.Run)
	d.say("The archiver writes the scan's events as standard Avro containers:")
	var got []change
	var readErr error
	if err := d.await(ctx, "the archive", func() bool {
		if p := w.Progress(); len(p) == 0 || p[0].Events < int64(len(want)) {
			return false
		}
		got, readErr = d.readArchive(ctx)
		return readErr != nil || len(got) >= len(want)
	}); err != nil || readErr != nil {
		return errors.Join(err, readErr)
	}
	d.checks = append(d.checks, func(context.Context) (check, error) {
		return compare("events were read back from the archive, once each", want, got), nil
	})
	for objects := d.Env.Storage.Bucket(bucket).Objects(ctx, nil); ; {
		o, err := objects.Next()
		if errors.Is(err, iterator.Done) {
			return nil
		} else if err != nil {
			return err
		}
		d.say("  gs://%s/%s (%d bytes)", bucket, o.Name, o.Size)
	}
}

func (d *demo) readArchive(ctx context.Context) (all []change, err error) {
	r, err := archiver.NewReader(archiver.ReaderConfig{Storage: d.Env.Storage, Bucket: bucket, Logger: quiet})
	if err != nil {
		return nil, err
	}
	for e, err := range r.Events(ctx) {
		if err != nil {
			return nil, err
		}
		c := change{id: e.ID, op: e.Op}
		if err := e.Decode(&c.row); err != nil {
			return nil, err
		}
		all = append(all, c)
	}
	return all, nil
}
