//go:build !unix

package benchkit

import (
	"time"
)

// Only wall time is measured here.

func cpuTime() time.Duration { return 0 }

func peakMiB() float64 { return 0 }
