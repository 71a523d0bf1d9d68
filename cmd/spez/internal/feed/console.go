package feed

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/cmd/spez/internal/admin"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/queue"
)

const (
	// pageSize is the rejected rows or jobs on a page.
	pageSize = 20
	// findEvery is how often the database is searched for queues.
	findEvery = 10 * time.Second
)

// Console is the [admin.Store] of one feed and its queues, or of all in a state database.
type Console struct {
	state *spanner.Client
	// own is the feed that this process has the settings of, or nil.
	own *Feed
	all bool
	// clearing is held while rejected rows are resent or dismissed, so that two pages do not both send a row.
	clearing sync.Mutex

	mu      sync.Mutex
	queues  []*queue.Queue
	foundAt time.Time
	tied    []string // the queues that the feeds' tables go to
}

// NewConsole returns the Console of a whole state database. own is nil, or the one feed whose rejected rows it can resend.
func NewConsole(state *spanner.Client, own *Feed) *Console {
	return &Console{state: state, own: own, all: true}
}

// Page returns what a replica's console shows.
func (f *Feed) Page() admin.Config {
	return admin.Config{Title: "feed " + f.cfg.Settings.FeedName, Local: f.local, Store: &Console{state: f.Feed().State, own: f}}
}

func (f *Feed) local() (tables []admin.Table) {
	for _, p := range f.Progress() {
		t := admin.Table{Name: p.Table, Rows: p.Rows, Lag: p.Lag, Standby: p.Units == 0, Problem: problem(p.Problem), Error: p.LastError}
		if p.Backfilling {
			t.State = admin.Backfilling
		} else if p.Gaps > 0 {
			t.State = admin.Incomplete
		}
		tables = append(tables, t)
	}
	return tables
}

// Flags returns the flags with which a command acts on a feed.
func Flags(f poller.Feed) string {
	name, source, elsewhere := strings.Cut(f.String(), "@")
	flags := "--feed-name " + name
	if parts := strings.Split(source, "/"); elsewhere && len(parts) == 6 { // projects/P/instances/I/databases/D
		flags += fmt.Sprintf(" --project-id %s --instance-name %s --db-name %s --state-database %s",
			parts[1], parts[3], parts[5], f.State.DatabaseName())
	}
	return flags
}

func (c *Console) isOwn(f poller.Feed) bool {
	return c.own != nil && c.own.Feed().String() == f.String()
}

func (c *Console) handles(ctx context.Context) ([]poller.Feed, error) {
	if !c.all {
		return []poller.Feed{c.own.Feed()}, nil
	}
	feeds, err := poller.Feeds(ctx, c.state)
	if status.Code(err) == codes.NotFound {
		return nil, nil // the database may be only for queues; if it is missing itself, the search for those says so
	}
	return feeds, err
}

func (c *Console) handle(ctx context.Context, id string) (poller.Feed, error) {
	feeds, err := c.handles(ctx)
	if err != nil {
		return poller.Feed{}, err
	} else if i := slices.IndexFunc(feeds, func(f poller.Feed) bool { return f.String() == id }); i >= 0 {
		return feeds[i], nil
	}
	return poller.Feed{}, fmt.Errorf("there is no feed %.200q here", id)
}

// Feeds reads the feeds' stored state. It passes on no key.
func (c *Console) Feeds(ctx context.Context) ([]admin.Feed, error) {
	if !c.all {
		f, err := c.runningFeed(ctx)
		return []admin.Feed{f}, err
	}
	handles, err := c.handles(ctx)
	if err != nil {
		return nil, err
	}
	feeds := each(handles, func(h poller.Feed) admin.Feed {
		s, err := Stored(ctx, h)
		if err != nil {
			return admin.Feed{ID: h.String(), Name: h.Name, Error: err.Error()}
		}
		f := s.View()
		f.Resends = c.isOwn(h)
		return f
	})
	var tied []string
	for _, f := range feeds {
		tied = append(tied, destinationQueues(f.Tables, c.state.DatabaseName())...)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.Equal(tied, c.tied) {
		c.tied, c.foundAt = tied, time.Time{}
	}
	return feeds, nil
}

// runningFeed returns the feed of a replica's own page. Its lease may have lapsed, but it does run.
func (c *Console) runningFeed(ctx context.Context) (admin.Feed, error) {
	s, err := c.own.report(ctx)
	f := s.View()
	f.RunsHere, f.Resends = true, true
	for i := range f.Tables {
		if len(f.Replicas) == 0 && f.Tables[i].State == admin.Stopped {
			f.Tables[i].State = admin.Starting
		}
	}
	return f, err
}

// knownQueues returns the queues that exist, and those that should.
func (c *Console) knownQueues(ctx context.Context) ([]*queue.Queue, error) {
	if !c.all {
		return c.own.queues, nil
	}
	c.mu.Lock()
	queues, tied, recent := c.queues, c.tied, time.Since(c.foundAt) < findEvery
	c.mu.Unlock()
	if recent {
		return queues, nil
	}
	names, err := queue.Names(ctx, c.state)
	if err == nil {
		queues, err = openQueues(c.state, append(names, tied...))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil && slices.Equal(tied, c.tied) {
		c.queues, c.foundAt = queues, time.Now()
	}
	return queues, err
}

func (c *Console) queue(ctx context.Context, name string) (*queue.Queue, error) {
	queues, err := c.knownQueues(ctx)
	if err != nil {
		return nil, err
	} else if i := slices.IndexFunc(queues, func(q *queue.Queue) bool { return q.Name() == name }); i >= 0 {
		return queues[i], nil
	}
	return nil, fmt.Errorf("there is no queue %.200q here", name)
}

// Queues counts the queues' messages.
func (c *Console) Queues(ctx context.Context) ([]admin.Queue, error) {
	queues, err := c.knownQueues(ctx)
	if err != nil {
		return nil, err
	}
	return depths(ctx, queues, countCap), nil
}

// Rejects returns a page of a feed's rejected rows, the latest first.
func (c *Console) Rejects(ctx context.Context, query admin.Query) (page admin.Page[admin.Reject], err error) {
	h, err := c.handle(ctx, query.Feed)
	if err != nil {
		return page, err
	}
	var after poller.Reject
	if at, id, found := strings.Cut(query.After, " "); found {
		if after.CommitTime, err = time.Parse(time.RFC3339Nano, at); err != nil {
			return page, fmt.Errorf("the address names no page: %w", err)
		}
		after.ID = id
	}
	filter := poller.RejectFilter{All: true, Tables: strings.Fields(query.Table), Key: query.Key}
	found, err := h.LatestRejects(ctx, filter, after, pageSize)
	page.Items, page.Total, page.CountedAt = rejectsOf(found.Rejects), found.Total, found.Time
	if err == nil && found.More {
		last := page.Items[len(page.Items)-1]
		page.Next = last.CommitTime.UTC().Format(time.RFC3339Nano) + " " + last.ID
	}
	return page, err
}

func rejectsOf(rows []poller.Reject) (rejects []admin.Reject) {
	for _, r := range rows {
		rejects = append(rejects, admin.Reject(r))
	}
	return rejects
}
