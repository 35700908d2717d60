// Follows a live query, and tells when what it last said may be out of date.

// The server ends each stream after 10 s (`Seats.max_age`), and the next one starts with an event.
const QUIET_MS = 15000;
// That end is an "error" too, so the browser gets this long to come back by itself.
const RETURN_MS = 4000;

export function follow(url, { onResult, onLost }) {
  let source, deadline;

  function open() {
    deadline = Date.now() + QUIET_MS;
    source = new EventSource(url);
    source.onmessage = (event) => {
      deadline = Date.now() + QUIET_MS;
      onResult(JSON.parse(event.data));
    };
    source.onerror = () => (deadline = Math.min(deadline, Date.now() + RETURN_MS));
  }

  open();
  // An EventSource never notices a connection that hangs, and gives up at a status such as 502.
  setInterval(() => {
    if (Date.now() < deadline) return;
    source.close();
    open();
    onLost();
  }, 500);
}
