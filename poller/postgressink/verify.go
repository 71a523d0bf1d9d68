package postgressink

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/spez/spez/poller/copycheck"
)

type (
	// VerifyConfig says what [Sink.Verify] is to check.
	VerifyConfig = copycheck.Config
	// Difference is a row that the copy has wrong.
	Difference = copycheck.Difference
	// Report is how far a check has got.
	Report = copycheck.Report
)

// Verify compares a table's copy with its source, while both may be written. It takes one snapshot of the copy,
// and reads the source as of the time up to which that is complete. The source must keep old versions for as
// long as that takes. It changes nothing unless it is to repair, and its memory does not grow with the table.
func (s *Sink) Verify(ctx context.Context, cfg VerifyConfig) (Report, error) {
	return copycheck.Run(ctx, cfg, s.compare)
}

// errNoCommit ends the transaction of a comparison, which has nothing to keep.
var errNoCommit = errors.New("the comparison is over")

func (s *Sink) compare(ctx context.Context, cfg VerifyConfig, tell func(Difference)) (Report, error) {
	c := &comparison{VerifyConfig: cfg, tell: tell}
	err := s.transact(ctx, oneMoment, func(tx session) error {
		c.session = tx
		return cmp.Or(c.run(ctx), errNoCommit)
	})
	source, ofSource := errors.AsType[sourceError](err)
	switch {
	case errors.Is(err, errNoCommit):
		return c.Report, nil
	case !ofSource:
		return c.Report, s.explainFor(ctx, []string{cfg.Table}, err)
	case spanner.ErrCode(source.error) == codes.FailedPrecondition:
		return c.Report, fmt.Errorf("the check outlasted the source's old versions: raise version_retention_period: %w",
			source.error)
	}
	return c.Report, source.error
}

// sourceError is an error that is not PostgreSQL's.
type sourceError struct{ error }
