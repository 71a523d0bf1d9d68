package avro_test

import (
	"testing"

	"github.com/spez/spez/internal/benchkit"
)

// Encoding a row allocates nothing.
func BenchmarkReachEncode(b *testing.B) {
	benchkit.OneSize(b)
	for _, f := range formats {
		benchkit.Figure(b, string(f)+"-allocations", appendAllocations(f), benchkit.AtMost(0))
	}
}
