package main

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/spez/spez/archiver"
	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/cmd/spez/internal/setup"
)

func (a *app) archiveCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "archive", Short: "Keep events in Cloud Storage, print them, or send them again"}
	cmd.AddCommand(a.archiveRunCommand(), a.archiveCatCommand(), a.archiveReplayCommand())
	return cmd
}

func (a *app) archiveRunCommand() *cobra.Command {
	var rollInterval time.Duration
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Write events to the archive until stopped",
		Long: `Write events to the archive until stopped, many to an object.

It reads the subscriptions that setup made for the tables' topics, or the one that
--subscription names. With --publish-to-pubsub=false it empties the tables' queues
instead. A message is acknowledged once it is stored. Replicas can share the work.`,
		Example: `  spez archive run --table-name Orders --bucket-name gs://shop-archive/events
  spez archive run --subscription orders-archive --bucket-name shop-archive --roll-interval 5m`,
		Annotations: map[string]string{runsUntilStopped: ""},
		RunE: func(cmd *cobra.Command, _ []string) error {
			if rollInterval <= 0 || rollInterval > 30*time.Minute {
				return usagef("--roll-interval must be more than 0 and at most 30m")
			}
			w, err := a.newArchiver(rollInterval)
			if err != nil {
				return err
			}
			return a.runArchiver(cmd.Context(), w, rollInterval)
		},
	}
	cmd.Flags().DurationVar(&rollInterval, "roll-interval", time.Minute, "longest `DURATION` that an event waits for others to share its object")
	return cmd
}

func (a *app) newArchiver(rollInterval time.Duration) (_ *archiver.Writer, err error) {
	s := a.settings
	if s.BucketName == "" {
		return nil, config.Missing("bucketName")
	}
	cfg := archiver.Config{
		Bucket: s.BucketName, RollInterval: rollInterval, MaxBufferBytes: s.MaxBufferBytes, LeaseDuration: s.LeaseDuration, GracePeriod: s.GracePeriod,
		Logger: a.log, TracerProvider: a.tracers(), MeterProvider: a.meters(),
	}
	cfg.Queues = feed.Queues(s.Tables)
	for _, topic := range feed.Topics(s.Tables) {
		cfg.Subscriptions = append(cfg.Subscriptions, setup.ArchiveSubscription(topic))
	}
	switch {
	case s.Subscription != "":
		cfg.Subscriptions, cfg.Queues = []string{s.Subscription}, nil
	case len(cfg.Queues)+len(cfg.Subscriptions) > 0:
	case len(s.Tables) > 0:
		return nil, usagef("the archiver reads Pub/Sub topics and queues, and these tables go to neither: give it a feed of its own")
	case s.Defaults.Queue != "":
		cfg.Queues = []string{s.Defaults.Queue}
	case s.Defaults.Topic != "":
		cfg.Subscriptions = []string{setup.ArchiveSubscription(s.Defaults.Topic)}
	default:
		return nil, usagef("nothing to archive: set tableName, subscription, topic or queue")
	}
	if len(cfg.Queues) > 0 {
		if cfg.Spanner, err = a.clients.State(); err != nil {
			return nil, err
		}
	}
	if len(cfg.Subscriptions) > 0 {
		if cfg.PubSub, err = a.clients.PubSub(); err != nil {
			return nil, err
		}
	}
	if cfg.Storage, err = a.clients.Storage(); err != nil {
		return nil, err
	}
	w, err := archiver.New(cfg)
	if err != nil {
		return nil, &config.Error{Problems: []string{err.Error()}}
	}
	a.log.Info("archiving", "archive", s.BucketName, "subscriptions", cfg.Subscriptions, "queues", cfg.Queues)
	return w, nil
}

func (a *app) runArchiver(ctx context.Context, w *archiver.Writer, rollInterval time.Duration) error {
	// Events count when their object is stored, so a rate must span some objects.
	_, stopAdmin, err := a.serveAdmin(ctx, admin.Config{Title: "archiver", RateOver: max(2*rollInterval, 10*time.Second), Local: func() (tables []admin.Table) {
		for _, p := range w.Progress() {
			t := admin.Table{Name: cmp.Or(p.Table, "(poison)"), Rows: p.Events, Lag: p.Lag}
			if p.LastError != "" {
				t.Problem = admin.Problem{What: p.LastError, Fix: "mend what it names; messages wait meanwhile, for as long as their subscription keeps them"}
			}
			tables = append(tables, t)
		}
		return tables
	}})
	if err != nil {
		return err
	}
	defer stopAdmin()
	tally := func() string {
		var events, objects, poison int64
		for _, p := range w.Progress() {
			if p.Table == "" {
				poison += p.Events
			} else {
				events, objects = events+p.Events, objects+p.Objects
			}
		}
		return fmt.Sprintf("events archived: %d, objects: %d, poison: %d", events, objects, poison)
	}
	var last string
	stopProgress := a.progress(func() string {
		line := tally()
		if line == last && !a.console.Terminal() {
			return "" // an idle archiver logs nothing
		}
		last = line
		return line
	})
	err = w.Run(ctx)
	stopProgress()
	if err == nil {
		a.log.Info(tally())
	}
	return err
}
