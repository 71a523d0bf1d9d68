package setup

import (
	"context"
	"errors"
	"fmt"
)

// stream creates the change stream if it is missing. One that exists may have
// other readers, so it is checked and never altered.
func (p *planner) stream() Step {
	step := Step{What: "change stream " + p.Settings.ChangeStream, Apply: func(ctx context.Context) error {
		if len(p.sourceDDL.Stream) == 0 {
			return p.checkStream(ctx)
		}
		err := p.alterSource(ctx, p.sourceDDL.Stream)
		if err != nil {
			// A stream has no IF NOT EXISTS. A rival may have made it, perhaps for other tables.
			if left, again := p.feed.SourceDDL(ctx); again == nil && len(left.Stream) == 0 {
				return p.checkStream(ctx)
			}
		}
		return err
	}}
	switch {
	case len(p.sourceDDL.Stream) > 0:
		step.Commands = p.source.update(p.sourceDDL.Stream)
	case p.streamFaults != nil:
		step.Commands = []string{comment(p.streamFaults.Error())}
	}
	return step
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
