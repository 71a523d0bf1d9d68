package setup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	database "cloud.google.com/go/spanner/admin/database/apiv1"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/cmd/spez/internal/clients"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/cmd/spez/internal/feed"
	"github.com/spez/spez/internal/ddl"
	"github.com/spez/spez/internal/dialect"
	"github.com/spez/spez/poller"
	"github.com/spez/spez/poller/queuesink"
	"github.com/spez/spez/queue"
)

// lookTimeout bounds each read that a plan is made from.
const lookTimeout = 30 * time.Second

// Config says what to set up. All but Sample are required.
type Config struct {
	Settings *config.Settings
	Clients  *clients.Set
	// Sample also creates the source database, and a sample table for each name
	// that has none.
	Sample bool
	Logger *slog.Logger
}

// planner holds what has been learnt of the databases.
type planner struct {
	Config
	feed          *feed.Feed
	project       string
	source, state db

	// hasState is set if there are state tables, and earlierQueues has those that an earlier release made.
	hasState      bool
	earlierQueues []string

	sourceDialect, stateDialect dialect.Dialect
	topics                      []string // full names
	sourceDDL                   poller.SourceDDL
	sinkSteps                   Plan
	bigQuery                    []string // the projects of its tables

	// Only Print needs these.
	tables       []string
	spelling     spelling
	mutable      bool            // the stream's key ranges
	streamFaults error           // why an existing change stream will not do
	customRoles  map[string]bool // those that the script has created so far
}

// Run creates what is missing, and writes a line to w for each thing that is ready.
func Run(ctx context.Context, cfg Config, w io.Writer) error {
	cfg, closeClients := cfg.withoutDatabaseRole(ctx)
	defer closeClients()
	p, err := newPlanner(cfg)
	if err != nil {
		return err
	}
	if err := p.sample().Apply(ctx, w); err != nil {
		return err
	}
	// The source is checked before all else, so that a typo leaves nothing behind.
	if err := p.look(ctx); err != nil {
		return err
	}
	rest, err := p.rest()
	if err != nil {
		return err
	}
	return rest.Apply(ctx, w)
}

// Print writes the shell commands that Run stands for, and those that only a
// person should run. It changes nothing. If it cannot read the databases, it
// says so and goes by the settings alone.
func Print(ctx context.Context, cfg Config, w io.Writer) error {
	cfg, closeClients := cfg.withoutDatabaseRole(ctx)
	defer closeClients()
	p, err := newPlanner(cfg)
	if err != nil {
		return err
	}
	var listErr error
	p.tables, listErr = p.feed.Tables(ctx)
	if err = cmp.Or(p.look(ctx), listErr); err == nil && p.Settings.DatabaseRole != "" {
		err = p.lookForGrants(ctx)
	}
	if err == nil && p.Settings.ChangeStream != "" && len(p.sourceDDL.Stream) == 0 {
		p.streamFaults = p.checkStream(ctx)
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if err != nil {
		cfg.Logger.WarnContext(ctx, "the commands may be incomplete, and assume GoogleSQL where the dialect is unknown", "error", err)
	}
	if p.streamFaults != nil {
		cfg.Logger.WarnContext(ctx, "the commands leave the change stream as it is, and it will not do", "error", p.streamFaults)
	}
	rest, err := p.rest()
	if err != nil {
		return err
	}
	_, err = io.WriteString(w, slices.Concat(Plan{p.services()}, p.sample(), rest).Script())
	return err
}

func newPlanner(cfg Config) (*planner, error) {
	f, err := feed.New(feed.Config{Settings: cfg.Settings, Clients: cfg.Clients, NoRows: true, Logger: cfg.Logger})
	if err != nil {
		return nil, err
	}
	project, err1 := cfg.Clients.Project()
	source, err2 := cfg.Clients.DatabaseName(cfg.Settings.DBName)
	state, err3 := cfg.Clients.DatabaseName(cmp.Or(cfg.Settings.StateDatabase, cfg.Settings.DBName))
	return &planner{
		Config: cfg, feed: f, project: project, source: db(source), state: db(state),
		sourceDialect: dialect.GoogleSQL, stateDialect: dialect.GoogleSQL, customRoles: map[string]bool{},
	}, errors.Join(err1, err2, err3)
}

// look reads the databases. After an error, p keeps what it had learnt.
func (p *planner) look(ctx context.Context) error {
	d, err := dialectOf(ctx, p.Clients.Source)
	if spanner.ErrCode(err) == codes.NotFound {
		return fmt.Errorf("%s does not exist: check instanceName and dbName, or pass --sample to create it with a sample table", p.source)
	} else if err != nil {
		return err
	}
	p.sourceDialect = d
	if d, err = dialectOf(ctx, p.Clients.State); err == nil {
		p.stateDialect = d
		p.findEarlier(ctx)
	} else if spanner.ErrCode(err) != codes.NotFound {
		return err
	}
	// This also fails for a table that is missing, or cannot be captured.
	if p.sourceDDL, err = p.feed.SourceDDL(ctx); err != nil {
		return err
	}
	return p.planSinks(ctx)
}

func dialectOf(ctx context.Context, open func() (*spanner.Client, error)) (dialect.Dialect, error) {
	client, err := open()
	if err != nil {
		return 0, err
	}
	ctx, cancel := context.WithTimeout(ctx, lookTimeout)
	defer cancel()
	return dialect.Of(ctx, client)
}

func (p *planner) sample() Plan {
	if !p.Sample {
		return nil
	}
	statements := func(d dialect.Dialect) (list []string) {
		for _, t := range p.Settings.Tables {
			if t.Name == config.AllTables {
				t.Name = SampleName
			}
			list = append(list, SampleTable(d, t.Name, t.TimestampColumn))
		}
		return list
	}
	return Plan{p.database(p.source, p.Clients.Source), {
		What:     "sample tables in " + p.source.id(),
		Commands: p.source.update(statements(p.sourceDialect)),
		Apply: func(ctx context.Context) error {
			d, err := dialectOf(ctx, p.Clients.Source)
			if err != nil {
				return err
			}
			return p.alterSource(ctx, statements(d))
		},
	}}
}

// rest returns the steps that follow the source's tables.
func (p *planner) rest() (plan Plan, err error) {
	if p.state != p.source {
		plan = append(plan, p.database(p.state, p.Clients.State))
	}
	stateDDL := poller.DDL
	if p.hasState {
		stateDDL = poller.UpgradeDDL
	}
	plan = append(plan, Step{
		What:     "state tables in " + p.state.id(),
		Commands: p.state.update(stateDDL(databasepb.DatabaseDialect(p.stateDialect))),
		Apply:    p.inState(poller.Create),
	})
	for _, name := range feed.Queues(p.Settings.Tables) {
		step, err := p.queue(name)
		if err != nil {
			return nil, err
		}
		plan = append(plan, step)
	}
	for _, name := range feed.Topics(p.Settings.Tables) {
		if !strings.Contains(name, "/") {
			name = "projects/" + p.project + "/topics/" + name
		}
		p.topics = append(p.topics, name)
		plan = append(plan, p.topic(name))
		if !p.subscribesArchiver() {
			plan = append(plan, p.reader(name))
		}
	}
	archiving, err := p.archive()
	if err != nil {
		return nil, err
	}
	plan = slices.Concat(plan, p.sinkSteps, archiving)
	if p.Settings.ChangeStream != "" {
		plan = append(plan, p.stream())
	}
	if shards := p.sourceDDL.Shards; len(shards) > 0 {
		plan = append(plan, Step{Optional: true, Commands: p.source.update(shards),
			What: "optional: a shard column and its index, so that a poll reads only new rows.\nThis alters your tables, so Spez never runs it."})
	}
	if p.Settings.DatabaseRole != "" {
		step, err := p.databaseRole()
		if err != nil {
			return nil, err
		}
		plan = append(plan, step)
	}
	return append(plan, p.roles()), nil
}

// findEarlier notes what a printed script has to upgrade. What cannot be read is taken to be missing.
func (p *planner) findEarlier(ctx context.Context) {
	state, _ := p.Clients.State() // its dialect has just been read
	_, err := poller.Feeds(ctx, state)
	p.hasState = err == nil
	for _, name := range feed.Queues(p.Settings.Tables) {
		q, err := queue.New(queue.Config{Client: state, Name: name})
		if p.hasState && err == nil && errors.Is(q.Check(ctx), queue.ErrNotUpgraded) {
			p.earlierQueues = append(p.earlierQueues, name)
		}
	}
}

func (p *planner) queue(name string) (Step, error) {
	statements, err := queuesink.DDL(databasepb.DatabaseDialect(p.stateDialect), name)
	commands := p.state.update(statements)
	if slices.Contains(p.earlierQueues, name) { // its rows move too, which no DDL can do
		commands = []string{"spez queue create " + Command(name)}
	}
	return Step{
		What:     "queue " + name,
		Commands: commands,
		Apply: p.inState(func(ctx context.Context, admin *database.DatabaseAdminClient, state *spanner.Client) error {
			return queuesink.Create(ctx, admin, state, name)
		}),
	}, err
}

func (p *planner) database(d db, open func() (*spanner.Client, error)) Step {
	return Step{What: "database " + string(d), Commands: []string{d.gcloud("create")}, Apply: func(ctx context.Context) error {
		// Whoever may not create databases is refused even for one that exists.
		if _, err := dialectOf(ctx, open); err == nil {
			return nil
		}
		admin, err := p.Clients.Admin()
		if err != nil {
			return err
		}
		return d.create(ctx, admin)
	}}
}

func (p *planner) inState(create func(context.Context, *database.DatabaseAdminClient, *spanner.Client) error) func(context.Context) error {
	return func(ctx context.Context) error {
		admin, err := p.Clients.Admin()
		if err != nil {
			return err
		}
		state, err := p.Clients.State()
		if err != nil {
			return err
		}
		if err = create(ctx, admin, state); status.Code(err) == codes.PermissionDenied && p.state == p.source {
			return fmt.Errorf("to leave the source read-only, set stateDatabase; otherwise: %w", err)
		}
		return err
	}
}

func (p *planner) alterSource(ctx context.Context, statements []string) error {
	admin, err := p.Clients.Admin()
	if err != nil {
		return err
	}
	return ddl.Apply(ctx, admin, string(p.source), statements)
}
