package queue

import (
	"testing"

	sppb "cloud.google.com/go/spanner/apiv1/spannerpb"
	"google.golang.org/grpc/codes"
	grpcstatus "google.golang.org/grpc/status"

	"github.com/spez/spez/speztest"
)

// On a busy queue, a read of all sections from their start steps over days of
// deleted entries.
func TestASweepTooSlowForOneCallStillEnds(t *testing.T) {
	g := plainRig(t)
	g.ok(g.Send(g.ctx, Message{Key: "a"}))
	g.env.Inject(speztest.Fault{Err: grpcstatus.Error(codes.DeadlineExceeded, "too slow"), Match: func(c speztest.Call) bool {
		read, _ := c.Request.(*sppb.ReadRequest)
		return read.GetRequestOptions().GetRequestTag() == "spez-queue-scan" && len(read.GetKeySet().GetRanges()) > 1
	}})
	r := g.receiver(ReceiverConfig{})
	if _, err := r.Claim(g.ctx, 1); err == nil {
		t.Fatal("the first claim met no fault")
	}
	g.claims(r, "a")
}
