package health

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"strconv"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/failure"
	"github.com/spez/spez/poller/internal/problem"
)

const (
	waitFix   = "nothing is lost; check the service and the network, since a restart does not help"
	grantFix  = "grant the roles that `spez setup --print` lists, or renew the credentials"
	doctorFix = "run `spez doctor`, and read the whole error in the replica's log"
)

var (
	// answered finds the status in a webhook's error.
	answered = regexp.MustCompile(`^webhook \S+ answers ([1-5]\d\d)\b`)
	sqlState = regexp.MustCompile(`^[0-9A-Z]{5}$`)
)

// Describe words an error for the stored health and for pages with no login. A service's or a sink's error
// may quote a key or a value, so none of its text is passed on: only its kind. A [problem.Problem] is in
// Spez's own words, or those of a sink that was shown no row.
func Describe(activity problem.Activity, err error) problem.Problem {
	if p, ok := errors.AsType[*problem.Problem](err); ok {
		return problem.Problem{Activity: activity, What: clip(p.What), Fix: clip(p.Fix)}
	}
	kind, fix := classify(err)
	return problem.Problem{Activity: activity, What: subjects[activity] + " fails" + kind, Fix: fix}
}

var subjects = map[problem.Activity]string{
	problem.Planning: "reading the schema", problem.Reading: "reading from Spanner",
	problem.Sending: "sending", problem.Checkpointing: "storing positions",
}

func classify(err error) (kind, fix string) {
	if failure.IsTransactionLost(err) {
		return ", since Spanner has dropped the transaction", waitFix
	}
	switch code := status.Code(err); code {
	case codes.Unknown:
	case codes.PermissionDenied, codes.Unauthenticated:
		return " with " + code.String(), grantFix
	case codes.NotFound:
		return " with NotFound", "a topic, queue or table is gone: run `spez setup`, and subscribe anew to a new topic"
	case codes.ResourceExhausted:
		return " with ResourceExhausted", "raise the quota that the replica's log names"
	case codes.Unavailable, codes.DeadlineExceeded, codes.Aborted, codes.Internal, codes.Canceled:
		return " with " + code.String(), waitFix
	default:
		return " with " + code.String(), doctorFix
	}
	if m := answered.FindStringSubmatch(err.Error()); m != nil {
		code, _ := strconv.Atoi(m[1]) // three digits
		if fix = "check the webhook's URL, and the secret or audience that it expects"; code >= 500 || code == http.StatusTooManyRequests {
			fix = waitFix
		}
		return fmt.Sprintf(" with HTTP %d %s", code, http.StatusText(code)), fix
	}
	var sql interface{ SQLState() string }
	switch {
	case errors.As(err, &sql) && sqlState.MatchString(sql.SQLState()):
		return " with SQLSTATE " + sql.SQLState(), doctorFix
	case errors.Is(err, context.DeadlineExceeded):
		return ", with no answer in time", waitFix
	case errors.As(err, new(*tls.CertificateVerificationError)):
		return ", since the server's certificate is not trusted", "mend the certificate, or the address in the settings"
	case errors.As(err, new(*net.DNSError)):
		return ", since the host's name is not found", "correct the address in the settings, or the DNS"
	case errors.As(err, new(net.Error)):
		return ", since the connection is refused or lost", waitFix
	}
	return "", doctorFix
}

func clip(s string) string { return fmt.Sprintf("%.600s", strings.ToValidUTF8(s, "?")) }
