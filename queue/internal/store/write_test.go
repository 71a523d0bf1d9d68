package store

import (
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/spez/spez/queue/internal/claim"
)

func TestClaimsShareMutationsAndFewAllocations(t *testing.T) {
	rows, holder, shared := make([]*Row, claim.MaxBatch), NewHolder("worker", time.Now()), 0
	for i := range rows {
		rows[i] = NewRow(fmt.Sprint(i), "", nil, "", time.Time{})
	}
	each := testing.AllocsPerRun(5, func() {
		tx := &Tx{Reader: Reader{Store: new(Store)}}
		for _, r := range rows {
			tx.Claim(r, holder, true)
		}
		shared = len(mutations(tx.writes))
	}) / claim.MaxBatch
	if shared > 2 || math.Round(each) > 16 {
		t.Errorf("%d claims took %d mutations, and %.2f allocations each", len(rows), shared, each)
	}
}
