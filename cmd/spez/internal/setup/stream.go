package setup

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spez/spez/cmd/spez/internal/clients"
	"github.com/spez/spez/cmd/spez/internal/config"
	"github.com/spez/spez/poller/copysink"
)

// stream creates the change stream if it is missing. One that exists may have other readers, so it is
// checked and never altered, unless it is the feed's own and lacks one of the feed's tables.
func (p *planner) stream() Step {
	create := p.createStream(clients.Emulated())
	step := Step{What: "change stream " + p.Settings.ChangeStream, Apply: func(ctx context.Context) error {
		if len(create) == 0 {
			return p.mendStream(ctx)
		}
		err := p.alterSource(ctx, create)
		if err != nil {
			// A stream has no IF NOT EXISTS. A rival may have made it, perhaps for other tables.
			if left, again := p.feed.SourceDDL(ctx); again == nil && len(left.Stream) == 0 {
				return p.checkStream(ctx)
			}
		}
		return err
	}}
	switch {
	case len(create) > 0:
		step.Commands = p.source.update(create)
	case p.streamFaults != nil:
		step.Commands = []string{comment(p.streamFaults.Error())}
	}
	return step
}

// createStream returns the statement, if any, that creates the stream.
//
// A stream for all tables would also record Spez's own, and so each queued payload at every claim. Spanner can
// leave out no table, but it can leave out the commits that ask for that, as Spez's do. A user's may ask too,
// so the stream of a copy, which must miss nothing, does not allow it. No emulator knows the option.
func (p *planner) createStream(emulated bool) []string {
	allTables := slices.ContainsFunc(p.Settings.Tables, func(t config.Table) bool { return t.Name == config.AllTables })
	hasCopy := slices.ContainsFunc(p.Settings.Tables, config.Table.IsCopy)
	if len(p.sourceDDL.Stream) == 0 || !allTables || p.state != p.source || hasCopy || emulated {
		return p.sourceDDL.Stream
	}
	return []string{strings.TrimSuffix(p.sourceDDL.Stream[0], ")") + ", allow_txn_exclusion = true)"}
}

func (p *planner) mendStream(ctx context.Context) error {
	if p.Settings.ChangeStream != copysink.Stream(p.Settings.FeedName) {
		return p.checkStream(ctx)
	}
	for _, f := range p.feed.Check(ctx) {
		alter, _, setsTables := strings.Cut(f.Fix, " SET FOR ")
		if f.Warning || !setsTables || !strings.HasPrefix(alter, "ALTER CHANGE STREAM ") {
			continue
		}
		if clients.Emulated() { // given a longer list, it forgets the tables that the stream has watched so far
			f.Fix = alter + " SET FOR ALL"
		}
		if err := p.alterSource(ctx, []string{f.Fix}); err != nil {
			return err
		}
	}
	return p.checkStream(ctx)
}

// checkStream returns what would keep `spez run` from reading the change stream,
// each problem with its fix on the next line. The feed's state is left out:
// setup comes before switch-source, and with --print there may be none yet.
func (p *planner) checkStream(ctx context.Context) error {
	var problems []error
	for _, f := range p.feed.Check(ctx) {
		switch {
		case f.Warning || f.Subject == "state":
		case f.Fix == "":
			problems = append(problems, errors.New(f.Problem))
		default:
			problems = append(problems, fmt.Errorf("%s. To mend it:\n%s", f.Problem, f.Fix))
		}
	}
	return errors.Join(append(problems, ctx.Err())...)
}
