package cache

import "testing"

func TestACacheStaysWithinItsBound(t *testing.T) {
	var c Cache[int, bool]
	for i := range 1000 {
		c.Put(i/2, true, maxBytes/10)
		if !c.Get(i/2) || len(c.entries) != min(i/2+1, 10) {
			t.Fatalf("after %d puts it has %d entries", i+1, len(c.entries))
		}
	}
}
