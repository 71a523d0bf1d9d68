package poller

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/state"
)

// ErrRejected is returned by a Run with [Config.Once] that has sent all it can,
// but whose feed has rejected rows on record. [Poller.Status] lists them.
var ErrRejected = errors.New("some rows were rejected and not sent: list them with `spez status`")

// problem is a fault in the set-up, which waiting will not cure.
type problem struct {
	what, fix string
	// fatal marks a problem that stops the feed, since to go on could lose data.
	fatal bool
}

func (p *problem) Error() string { return p.what + ": " + p.fix }

func problemf(fix, format string, args ...any) *problem {
	return &problem{what: fmt.Sprintf(format, args...), fix: fix}
}

func fatalf(fix, format string, args ...any) *problem {
	p := problemf(fix, format, args...)
	p.fatal = true
	return p
}

func isFatal(err error) bool {
	p, ok := errors.AsType[*problem](err)
	return ok && p.fatal || errors.Is(err, state.ErrNewerVersion)
}

// isLasting reports whether err will come back until someone mends its cause.
func isLasting(err error) bool {
	switch status.Code(err) {
	case codes.NotFound, codes.PermissionDenied, codes.Unauthenticated, codes.InvalidArgument, codes.Unimplemented:
		return true
	}
	return errors.As(err, new(*problem)) || isFatal(err)
}

// isOutage reports whether err says only that a service is away or busy.
func isOutage(err error) bool {
	s, isStatus := status.FromError(err)
	switch s.Code() {
	case codes.Unavailable, codes.DeadlineExceeded, codes.Canceled, codes.Aborted, codes.ResourceExhausted, codes.Internal:
		return true
	case codes.Unknown:
		return isStatus || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)
	}
	return false
}
