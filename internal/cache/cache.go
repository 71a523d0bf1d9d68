// Package cache keeps schemas, and what is derived from them, within a bound.
package cache

import "sync"

// maxBytes bounds a cache by the text of its schemas. That is thousands of
// ordinary ones, or dozens of the widest.
const maxBytes = 8 << 20

// Cache evicts at random when it is full. The zero value is empty, and it is safe for concurrent use.
type Cache[K comparable, V any] struct {
	mu      sync.RWMutex
	entries map[K]entry[V]
	bytes   int
}

type entry[V any] struct {
	value V
	bytes int
}

// Get returns the zero value if there is no such key.
func (c *Cache[K, V]) Get(key K) V {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.entries[key].value
}

// Put keeps a value that stands for so many bytes.
func (c *Cache[K, V]) Put(key K, value V, bytes int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.entries == nil {
		c.entries = map[K]entry[V]{}
	}
	c.bytes += bytes - c.entries[key].bytes
	delete(c.entries, key)
	for old, e := range c.entries {
		if c.bytes <= maxBytes {
			break
		}
		c.bytes -= e.bytes
		delete(c.entries, old)
	}
	c.entries[key] = entry[V]{value, bytes}
}
