package ratelimit

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const (
	day = 24 * time.Hour

	// Lua's numbers hold these exactly, and so do the integers of HTTP headers.
	maxLimit  int64 = 999_999_999_999_999
	maxWindow       = 36500 * day

	maxRateText = 100
)

// A Rate allows Limit requests in Window. Limit is at least 1, and Window at
// least a millisecond. A limiter rounds Window up to a whole millisecond.
//
// As text, in a flag, JSON or YAML, it takes the forms that [ParseRate] reads.
type Rate struct {
	Limit  int
	Window time.Duration
}

// Per returns the rate of limit requests in window.
func Per(limit int, window time.Duration) Rate { return Rate{limit, window} }

func (r Rate) check() error {
	switch {
	case r.Limit < 1 || int64(r.Limit) > maxLimit:
		return fmt.Errorf("the limit is %d, and must be from 1 to %d", r.Limit, maxLimit)
	case r.Window < time.Millisecond || r.Window > maxWindow:
		return fmt.Errorf("the window is %v, and must be from 1ms to %s, such as 10*time.Second", r.Window, formatWindow(maxWindow))
	}
	return nil
}

// String returns the rate in a form that [ParseRate] reads, such as "5/10s".
func (r Rate) String() string { return strconv.Itoa(r.Limit) + "/" + formatWindow(r.Window) }

// MarshalText returns the same text as [Rate.String].
func (r Rate) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText sets r to what [ParseRate] reads in text.
func (r *Rate) UnmarshalText(text []byte) error {
	parsed, err := ParseRate(string(text))
	if err == nil {
		*r = parsed
	}
	return err
}

// formatWindow is part of the format of Redis keys, so its output must not change.
func formatWindow(d time.Duration) string {
	if d > day && d%day == 0 {
		return strconv.Itoa(int(d/day)) + "d"
	}
	text := d.String()
	if strings.HasSuffix(text, "m0s") {
		text = strings.TrimSuffix(text, "0s")
	}
	if strings.HasSuffix(text, "h0m") {
		text = strings.TrimSuffix(text, "0m")
	}
	return text
}

// ParseRate reads a rate such as "5/10s", "3/1h30m", "100/minute", "5 per 10
// seconds", "5 in 10s" or "1 request every 2 days". It ignores letter case and extra white space. The units run from
// milliseconds to weeks; "m" is a minute and a day is 24 hours. Months and years
// are refused, because their length varies.
func ParseRate(s string) (Rate, error) {
	rate, err := parseRate(s)
	if err != nil {
		return Rate{}, fmt.Errorf(`ratelimit: rate %.*q: %w; write one like "5/10s" or "100 per minute"`, maxRateText, s, err)
	}
	return rate, nil
}

var (
	rateSyntax = regexp.MustCompile(`^(.*?) ?(?:requests?|reqs?|r)? ?(?:/|per|every| in ) ?(.*)$`)
	termSyntax = regexp.MustCompile(`^(\d*\.?\d+)? ?([a-z]*) ?`)

	unitSymbols = map[time.Duration]string{time.Millisecond: "ms", time.Second: "s", time.Minute: "m", time.Hour: "h"}
)

func parseRate(s string) (Rate, error) {
	if s = strings.TrimSpace(s); len(s) > maxRateText {
		return Rate{}, fmt.Errorf("it is longer than %d bytes", maxRateText)
	}
	parts := rateSyntax.FindStringSubmatch(strings.ToLower(strings.Join(strings.Fields(s), " ")))
	if parts == nil || parts[2] == "" {
		return Rate{}, errors.New("it has no window")
	}
	limit, err := strconv.Atoi(parts[1])
	if err != nil {
		return Rate{}, fmt.Errorf("the limit %q must be a whole number up to %d, without separators", parts[1], maxLimit)
	}
	window, err := parseWindow(parts[2])
	if err != nil {
		return Rate{}, err
	}
	rate := Rate{limit, window}
	return rate, rate.check()
}

// parseWindow reads a unit alone, or a sum of terms such as "1h 30min".
func parseWindow(text string) (time.Duration, error) {
	if unit := unitLength(text); unit != 0 {
		return unit, nil
	}
	var sum time.Duration
	for rest := text; rest != ""; {
		term := termSyntax.FindStringSubmatch(rest)
		rest = rest[len(term[0]):]
		number, name := term[1], term[2]
		unit := unitLength(name)
		switch {
		case name != "" && unit == 0:
			return 0, fmt.Errorf("the unit %q is not one of ms, s, m, h, d or w (for a month, write 30d)", name)
		case name == "" && rest == "":
			return 0, fmt.Errorf("the window %q has no unit", text)
		case name == "" || number == "":
			return 0, fmt.Errorf("the window %q is not a length of time", text)
		}
		// ParseDuration reads decimals exactly, but no unit above an hour.
		base := min(unit, time.Hour)
		length, err := time.ParseDuration(number + unitSymbols[base])
		if err != nil || length > (maxWindow-sum)/(unit/base) {
			return 0, fmt.Errorf("the window %q is longer than %s", text, formatWindow(maxWindow))
		}
		sum += length * (unit / base)
	}
	return sum, nil
}

// unitLength returns 0 for an unknown unit.
func unitLength(name string) time.Duration {
	switch name {
	case "ms", "msec", "msecs", "millisecond", "milliseconds":
		return time.Millisecond
	case "s", "sec", "secs", "second", "seconds":
		return time.Second
	case "m", "min", "mins", "minute", "minutes":
		return time.Minute
	case "h", "hr", "hrs", "hour", "hours":
		return time.Hour
	case "d", "day", "days":
		return day
	case "w", "wk", "week", "weeks":
		return 7 * day
	}
	return 0
}
