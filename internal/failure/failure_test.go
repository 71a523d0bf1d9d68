package failure

import (
	"slices"
	"testing"
)

func TestBisectKeepsOrderAndFindsEachFault(t *testing.T) {
	var passed, faulty []int
	err := Bisect([]int{1, 2, -3, 4, 5, -6, 7}, func(part []int) (bool, error) {
		switch {
		case slices.Min(part) > 0:
			passed = append(passed, part...)
			return false, nil
		case len(part) == 1:
			faulty = append(faulty, part[0])
		}
		return true, nil
	})
	if err != nil || !slices.Equal(passed, []int{1, 2, 4, 5, 7}) || !slices.Equal(faulty, []int{-3, -6}) {
		t.Errorf("passed %v, faulty %v, error %v", passed, faulty, err)
	}
}
