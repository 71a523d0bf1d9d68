package spezclient_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/spez/spez/internal/proctest"
	"github.com/spez/spez/spezclient"
	"github.com/spez/spez/speztest"
)

func TestACallThatWaitsForANewSessionEndsWithItsContext(t *testing.T) {
	env := speztest.New(t, speztest.Config{})
	client, err := spanner.NewClient(t.Context(), env.Spanner.DatabaseName(), slices.Concat(env.ClientOptions(""), spezclient.Options())...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(client.Close)
	query := func(ctx context.Context) error {
		return client.Single().Query(ctx, spanner.NewStatement("SELECT 1")).Do(func(*spanner.Row) error { return nil })
	}
	if err := query(t.Context()); err != nil {
		t.Fatal(err)
	}
	env.Inject(speztest.Fault{Method: "ExecuteStreamingSql", Times: 2, Err: status.Error(codes.NotFound, "Session not found")})
	release := env.Inject(speztest.Fault{Method: "CreateSession", Stall: true})
	created, first := env.Count("CreateSession"), make(chan error, 1)
	go func() { first <- query(t.Context()) }()
	proctest.Eventually(t, "the first call to ask for a session", func() bool { return env.Count("CreateSession") > created })

	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if err := query(ctx); spanner.ErrCode(err) != codes.DeadlineExceeded || len(first) > 0 {
		t.Errorf("the second call gave %v, and %d calls ended before it", err, len(first))
	}
	if release(); <-first != nil {
		t.Error("the first call failed")
	}
}
