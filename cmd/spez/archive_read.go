package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/spez/spez/archiver"
	"github.com/spez/spez/avro"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/internal/eventline"
	"github.com/spez/spez/poller"
)

// archiveChoice holds the flags that choose events from the archive.
type archiveChoice struct {
	tables   []string
	from, to string
}

func (c *archiveChoice) addFlags(cmd *cobra.Command) {
	cmd.Flags().StringSliceVar(&c.tables, "table", nil, "only these `TABLES`; by default those of tableName, or else all")
	cmd.Flags().StringVar(&c.from, "from", "", "only events committed at or after this `TIME`: RFC 3339, a date, or a span such as -2h")
	cmd.Flags().StringVar(&c.to, "to", "", "only events committed before this `TIME`")
}

func (a *app) archiveCatCommand() *cobra.Command {
	var choice archiveChoice
	cmd := &cobra.Command{
		Use:   "cat",
		Short: "Print archived events as JSON lines",
		Long: `Print archived events as JSON lines, once each and in commit order.

A foreign or damaged object is named, the rest is still read, and the exit code is 1.`,
		Example: `  spez archive cat --bucket-name gs://shop-archive/events --table Orders --from -2h
  spez archive cat --from 2026-03-01 --to 2026-03-02 | jq .row`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return a.readArchive(choice, func(r *archiver.Reader) error { return a.printArchive(cmd.Context(), r, cmd.OutOrStdout()) })
		},
	}
	choice.addFlags(cmd)
	return cmd
}

func (a *app) printArchive(ctx context.Context, r *archiver.Reader, w io.Writer) (err error) {
	out, damaged := bufio.NewWriter(w), 0
	defer func() { err = errors.Join(err, out.Flush()) }()
	var line []byte
	for e, err := range r.Events(ctx) {
		if _, ok := errors.AsType[*archiver.ObjectError](err); ok {
			damaged++
			a.log.ErrorContext(ctx, "cannot read all of an object", "error", err)
			continue
		} else if err != nil {
			return err
		}
		if line, err = eventline.Append(line[:0], &e.Event, e.Schema); err != nil {
			return fmt.Errorf("event %s: %w", e.ID, err)
		}
		if _, err := out.Write(line); err != nil {
			return nil //nolint:nilerr // Flush returns it again.
		}
	}
	if damaged > 0 {
		return fmt.Errorf("foreign or damaged objects, named above: %d", damaged)
	}
	return nil
}

func (a *app) archiveReplayCommand() *cobra.Command {
	var choice archiveChoice
	var asArchived bool
	cmd := &cobra.Command{
		Use:   "replay",
		Short: "Send archived events again",
		Long: `Send archived events again, with their ids and in commit order per row.

They go where run would send them, unless --topic or --queue names another place.
A foreign or damaged object is named, the rest is still sent, and the exit code is 1.`,
		Example: `  spez archive replay --table Orders --from 2026-03-01 --topic orders-rebuild
  spez archive replay --table Orders --queue rebuild_queue`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			toTopic, toQueue := cmd.Flags().Changed("topic"), cmd.Flags().Changed("queue")
			if toTopic && toQueue {
				return usagef("give --topic or --queue, not both")
			} else if cmd.Flags().Changed("filter") || cmd.Flags().Changed("when") {
				return usagef("a replay sends events as they were archived, and cannot filter them")
			}
			check := func(table string) error {
				if setting := unappliedSetting(a.settings.Table(table)); setting != "" && !asArchived {
					return fmt.Errorf("a replay cannot apply the %s of %s, and the archive may hold what that leaves out: "+
						"if all of it may be sent, pass --as-archived", setting, table)
				}
				return nil
			}
			for _, table := range choice.tablesOr(a.settings) { // before any is sent
				if err := check(table); err != nil {
					return err
				}
			}
			return a.readArchive(choice, func(r *archiver.Reader) error {
				sent, err := r.Replay(cmd.Context(), func(table string) (archiver.Destination, error) {
					if err := check(table); err != nil {
						return archiver.Destination{}, err
					}
					t := a.settings.Table(table)
					if toTopic || toQueue { // stronger than a table's own settings
						t.TopicColumn = ""
					}
					if toTopic && t.Sink == config.KafkaSink {
						t.Topic = a.settings.Defaults.Topic
					} else if toTopic {
						t.Sink, t.Topic = config.PubSub, a.settings.Defaults.Topic
					} else if toQueue {
						t.Sink, t.Queue = config.Queue, a.settings.Defaults.Queue
					}
					return a.replayDestination(cmd.Context(), t)
				})
				if err == nil || sent > 0 {
					fmt.Fprintln(cmd.OutOrStdout(), "events sent:", sent)
				}
				if err != nil && cmd.Context().Err() != nil {
					a.log.Warn("the replay was stopped before its end", "day", r.Progress().Day.Format(time.DateOnly))
				}
				return err
			})
		},
	}
	choice.addFlags(cmd)
	cmd.Flags().BoolVar(&asArchived, "as-archived", false, "send a table's events although its filters cannot be applied")
	return cmd
}

// unappliedSetting names a setting that keeps rows or values back, and that archived events cannot be checked against.
func unappliedSetting(t config.Table) string {
	switch {
	case t.Filter != "":
		return "filter"
	case t.When != "":
		return "when"
	}
	for embeds := t.Embed; len(embeds) > 0; embeds = slices.Concat(embeds[1:], embeds[0].Embed) {
		if e := embeds[0]; e.Filter != "" {
			return "filter of embed " + e.Name
		} else if len(e.IncludeColumns) > 0 {
			return "includeColumns of embed " + e.Name
		}
	}
	return ""
}

func (a *app) replayDestination(ctx context.Context, t config.Table) (archiver.Destination, error) {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	sinks, err := feed.NewSinks(a.clients, t)
	for _, sink := range sinks {
		if checked, ok := sink.(poller.Checker); ok && err == nil {
			err = checked.Check(ctx, t.Name)
		}
	}
	return archiver.Destination{
		Sink: feed.Join(sinks), OrderingLanes: t.OrderingLanes, Unordered: t.OrderingLanes == 0,
		CheckSchema: func(s *avro.Schema) error { return checkShown(t, s) },
	}, err
}

// checkShown refuses archived events that show a column which a table's settings hide. A replay alters no event.
func checkShown(t config.Table, s *avro.Schema) error {
	lists := config.Embed{ExcludeColumns: t.ExcludeColumns, HashColumns: t.HashColumns, Embed: t.Embed}
	if t.PayloadColumn == "" {
		lists.IncludeColumns = t.IncludeColumns
	}
	if name := hiddenColumn(lists, s.Columns()); name != "" {
		return fmt.Errorf("archived events of %s show column %s, which these settings hide: "+
			"replay from a later time, or with settings that allow it", t.Name, name)
	}
	return nil
}

// hiddenColumn returns the path of the first column that some lists would leave out or hash, if there is one.
func hiddenColumn(lists config.Embed, columns []avro.Column) string {
	for _, c := range columns {
		named := func(name string) bool { return strings.EqualFold(name, c.Name) }
		if i := slices.IndexFunc(lists.Embed, func(e config.Embed) bool { return named(e.Name) }); i >= 0 {
			embed := lists.Embed[i]
			embed.IncludeColumns = nil // its key is sent unlisted, and a schema does not say which fields those are
			if inner := hiddenColumn(embed, c.Fields()); inner != "" {
				return c.Name + "." + inner
			}
			continue
		}
		base, _ := c.Base()
		hashed, included := slices.ContainsFunc(lists.HashColumns, named), slices.ContainsFunc(lists.IncludeColumns, named)
		if hashed && base != avro.Hashed || !hashed && slices.ContainsFunc(lists.ExcludeColumns, named) ||
			len(lists.IncludeColumns) > 0 && !included && !c.Key {
			return c.Name
		}
	}
	return ""
}

// readArchive calls f with a reader of the chosen events, and shows its progress.
func (a *app) readArchive(choice archiveChoice, f func(*archiver.Reader) error) (err error) {
	s := a.settings
	if s.BucketName == "" {
		return config.Missing("bucketName")
	} else if choice.tables != nil && len(choice.tables) == 0 {
		return usagef("--table is empty: name a table, or leave the flag out")
	}
	cfg := archiver.ReaderConfig{
		Bucket: s.BucketName, Tables: choice.tablesOr(s), MaxBufferBytes: s.MaxBufferBytes, Logger: a.log,
	}
	if cfg.From, cfg.To, err = choice.span(time.Now()); err != nil {
		return err
	}
	if cfg.Storage, err = a.clients.Storage(); err != nil {
		return err
	}
	r, err := archiver.NewReader(cfg)
	if err != nil {
		return err
	}
	defer a.progress(func() string {
		p := r.Progress()
		if p.Days == 0 {
			return "listing the archive"
		}
		return fmt.Sprintf("%s (day %d of %d): %d objects read, %d events", p.Day.Format(time.DateOnly), min(p.Done+1, p.Days), p.Days, p.Objects, p.Events)
	})()
	return f(r)
}

// tablesOr returns the chosen tables, or else those of the settings. None means all.
func (c *archiveChoice) tablesOr(s *config.Settings) []string {
	if len(c.tables) > 0 || s.HasAllTables() {
		return c.tables
	}
	return tableNames(s.Tables)
}

func (c *archiveChoice) span(now time.Time) (from, to time.Time, err error) {
	if c.from != "" {
		if from, err = config.ParseTime(c.from, now); err != nil {
			return from, to, usagef("--from: %w", err)
		}
	}
	if c.to != "" {
		if to, err = config.ParseTime(c.to, now); err != nil {
			return from, to, usagef("--to: %w", err)
		} else if !to.After(from) {
			return from, to, usagef("--to must be after --from; for one whole day, give --to the next date")
		}
	}
	return from, to, nil
}
