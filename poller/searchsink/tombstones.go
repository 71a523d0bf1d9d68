package searchsink

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"time"
)

// A tombstone is the sink's own record of a delete, with the delete's version. The server forgets
// that version after a minute, or when a shard moves, and an older write would then bring the document back.
const (
	// tombstoneLife is longer than any change stream's retention, and so than any rewind.
	tombstoneLife = 31 * 24 * time.Hour
	purgeInterval = time.Hour
)

// tombstoneID is a hash, so that nothing of a deleted row stays.
func tombstoneID(index, id string) string {
	sum := sha256.Sum256([]byte(index + "/" + id))
	return base64.RawURLEncoding.EncodeToString(sum[:18])
}

// No row has either of these IDs: see [documentID].
const (
	absentID = "%absent"
	// lastDeleteID has a tombstone with the version of an index's latest delete. A later write needs no other look.
	lastDeleteID = "%any"
)

func (s *Sink) tombstoneOf(index, id string) target {
	return target{Index: s.tombstoneIndex(), ID: tombstoneID(index, id)}
}

// store writes and deletes documents in one request, and leaves a tombstone for each delete.
func (s *Sink) store(ctx context.Context, index string, docs []document) error {
	var request bulk
	var lastDelete int64
	for _, d := range docs {
		t := target{Index: index, ID: d.id}.at(d.version)
		if d.body != nil {
			request.add("index", t, d.body)
			continue
		}
		request.add("index", s.tombstoneOf(index, d.id).at(d.version), fmt.Appendf(nil, `{"index":%q,"at":%d}`, index, d.version))
		request.add("delete", t, nil)
		lastDelete = max(lastDelete, d.version)
	}
	if lastDelete > 0 {
		request.add("index", s.tombstoneOf(index, lastDeleteID).at(lastDelete), []byte("{}"))
	}
	return s.write(ctx, request, nil)
}

// deletedLater returns, by ID, the version of each delete that is later than one of the documents.
// A delete that comes between this and a write is one that the server still remembers.
//
// It fails if the index is missing, which a write would create with a mapping of the server's own guessing.
func (s *Sink) deletedLater(ctx context.Context, index string, docs []document) (map[string]int64, error) {
	last, err := s.versions(ctx, []target{s.tombstoneOf(index, lastDeleteID), {Index: index, ID: absentID}})
	if missingIndex(err) {
		err = cmp.Or(s.createOwnIndexes(ctx), err)
	}
	if err != nil {
		return nil, err
	}
	var older []document
	var tombstones []target
	for _, d := range docs {
		if d.version < last[0].Version {
			older, tombstones = append(older, d), append(tombstones, s.tombstoneOf(index, d.id))
		}
	}
	deleted := map[string]int64{}
	if len(older) == 0 {
		return deleted, nil
	}
	found, err := s.versions(ctx, tombstones)
	for i, h := range found {
		if h.Version > older[i].version {
			deleted[older[i].id] = h.Version
		}
	}
	return deleted, err
}

func (s *Sink) versions(ctx context.Context, wanted []target) ([]hit, error) {
	const path = "_mget?_source=false&filter_path=docs.found,docs._version,docs.error.type"
	return s.getMany(ctx, path, map[string][]target{"docs": wanted}, len(wanted))
}

// purgeTombstones now and then removes some that no change can be older than, since all up to a time are confirmed.
func (s *Sink) purgeTombstones(ctx context.Context, tables []string, through time.Time) error {
	if through.Sub(time.Unix(s.lastPurge.Load(), 0)) < purgeInterval {
		return nil
	}
	indexes := make([]string, len(tables))
	for i, table := range tables {
		indexes[i] = s.Index(table)
	}
	const (
		most  = 5000
		query = `{"max_docs":%d,"query":{"bool":{"filter":[{"terms":{"index":%s}},{"range":{"at":{"lt":%d}}}]}}}`
	)
	var reply struct{ Deleted int }
	body := fmt.Appendf(nil, query, most, encode(indexes), through.Add(-tombstoneLife).UnixNano())
	err := s.call(ctx, http.MethodPost, s.tombstoneIndex()+"/_delete_by_query?conflicts=proceed&refresh=true",
		body, &reply)
	if missingIndex(err) {
		return s.createOwnIndexes(ctx)
	}
	if err == nil && reply.Deleted < most {
		s.lastPurge.Store(through.Unix())
	}
	return err
}
