package admin

import "time"

// Queue is the depth of a queue, and its controls.
type Queue struct {
	Name             string  `json:"name"`
	Due              int64   `json:"due"`
	Delayed          int64   `json:"delayed"`
	Blocked          int64   `json:"blocked"`
	InFlight         int64   `json:"in_flight"`
	Dead             int64   `json:"dead"`
	OldestDueSeconds float64 `json:"oldest_due_seconds"`
	// Capped is set if a count stopped at its cap.
	Capped bool `json:"capped,omitempty"`
	// CountedAt is the moment that the counts are of, by Spanner's clock.
	CountedAt time.Time `json:"counted_at,omitzero"`

	Paused        bool      `json:"paused,omitempty"`
	PausedSince   time.Time `json:"paused_since,omitzero"`
	RateLimit     float64   `json:"rate_limit,omitempty"` // messages a second
	InFlightLimit int       `json:"in_flight_limit,omitempty"`
	KeepSeconds   float64   `json:"keep_seconds,omitempty"`
	// TenantRateLimit and TenantInFlightLimit hold for each tenant that has no limits of its own.
	TenantRateLimit     float64 `json:"tenant_rate_limit,omitempty"`
	TenantInFlightLimit int     `json:"tenant_in_flight_limit,omitempty"`

	// Workers counts the live receivers, and UnknownKinds the kinds that are due and that none of them knows.
	Workers      int       `json:"workers,omitempty"`
	UnknownKinds int       `json:"unknown_kinds,omitempty"`
	UnknownSince time.Time `json:"unknown_since,omitzero"`
	// OverdueSchedules counts those whose ticks are over a minute late.
	OverdueSchedules int       `json:"overdue_schedules,omitempty"`
	OverdueSince     time.Time `json:"overdue_since,omitzero"`

	// Error says why this one queue cannot be read. Its counts are then unknown, not zero.
	Error string `json:"error,omitempty"`
}

// Job is a message in a queue. All of it may be row data.
type Job struct {
	Key        string            `json:"key"`
	State      string            `json:"state"`
	Kind       string            `json:"kind,omitempty"`
	Group      string            `json:"group,omitempty"`
	Tenant     string            `json:"tenant,omitempty"`
	Worker     string            `json:"worker,omitempty"`
	Attempts   int               `json:"attempts"`
	SentAt     time.Time         `json:"sent_at,omitzero"`
	Since      time.Time         `json:"since,omitzero"`
	Until      time.Time         `json:"until,omitzero"`
	Attributes map[string]string `json:"attributes,omitempty"`
	Errors     []Failure         `json:"errors,omitempty"`
	Progress   string            `json:"progress,omitempty"`
	Payload    Excerpt           `json:"payload"`
	Result     Excerpt           `json:"result,omitzero"`
	// Steps are those of a workflow's run. They are read only for a job that is found by its whole key.
	Steps []Step `json:"steps,omitempty"`
}

// Excerpt is the beginning of a value of Size bytes, in hex if Binary is set.
type Excerpt struct {
	Text   string `json:"text"`
	Size   int    `json:"size"`
	Binary bool   `json:"binary,omitempty"`
	Cut    bool   `json:"cut,omitempty"`
}

// Failure is a job's failed attempt.
type Failure struct {
	Attempt int       `json:"attempt"`
	Time    time.Time `json:"time,omitzero"`
	Error   string    `json:"error"`
}

// Step is a step, a wait or an untaken signal of a workflow's run.
type Step struct {
	Name     string    `json:"name"`
	Kind     string    `json:"kind"`
	State    string    `json:"state"`
	Began    time.Time `json:"began,omitzero"`
	Ended    time.Time `json:"ended,omitzero"`
	Deadline time.Time `json:"deadline,omitzero"`
	Result   Excerpt   `json:"result,omitzero"`
	Error    string    `json:"error,omitempty"`
	// Children are the first few of the runs that it has started, those in trouble first. MoreChildren counts the rest.
	Children     []Child `json:"children,omitempty"`
	MoreChildren int     `json:"more_children,omitempty"`
}

// Child is a run that a step has started.
type Child struct {
	Key   string `json:"key"`
	State string `json:"state"`
	Error string `json:"error,omitempty"`
}

// Schedule sends a message at each of its ticks.
type Schedule struct {
	Key       string    `json:"key,omitempty"`
	Cron      string    `json:"cron"`
	TimeZone  string    `json:"time_zone,omitempty"`
	Next      time.Time `json:"next"`
	LastFired time.Time `json:"last_fired,omitzero"`
	Overdue   bool      `json:"overdue,omitempty"`
}

// Worker is a live receiver of a queue. One with no Kinds takes any.
type Worker struct {
	Name      string    `json:"name"`
	Kinds     []string  `json:"kinds,omitempty"`
	Idle      bool      `json:"idle"`
	StartedAt time.Time `json:"started_at"`
}

// Backlog is a tenant that has due jobs or limits of its own, or a kind that has due jobs and no worker.
// Its name may be row data.
type Backlog struct {
	Name             string  `json:"name"`
	OldestDueSeconds float64 `json:"oldest_due_seconds,omitempty"`
	// Limited is set for a tenant with limits of its own. A limit of zero is none.
	Limited       bool    `json:"limited,omitempty"`
	RateLimit     float64 `json:"rate_limit,omitempty"`
	InFlightLimit int     `json:"in_flight_limit,omitempty"`
}
