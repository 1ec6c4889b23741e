// SPDX-License-Identifier: GPL-2.0
/*
 * Times an NVMe-oF target that shares one CPU with its host and with the strict device.
 *
 * The target has the work items of its CQs and its modules, with the scheduling before and after
 * them, and the interrupts of a PCI NVMe disk. The strict device's verbs and its record of the
 * IOMMU's mappings are left out, as are all other interrupts and softirqs.
 *
 * Writing 0 to /sys/kernel/debug/rdma_meter starts a count, and reading it gives `work NS` and
 * `interrupts NS`. Writing 1 has the work items single-stepped instead, until reading logs their
 * instructions by function. They must not sleep then.
 */

/* kbuild links an object into only one module. */
#include "steps.c"

#include <linux/debugfs.h>
#include <linux/generic_pt/iommu.h>
#include <linux/interrupt.h>
#include <linux/sched/clock.h>
#include <linux/tracepoint.h>
#include <rdma/ib_verbs.h>

static u64 in_work, in_interrupts, elsewhere;

/* The sum that the time since `since` goes to, and those of the contexts that were interrupted. */
static u64 *account = &elsewhere, since;
static u64 *interrupted[4];
static unsigned int depth;

static bool profiles;
static struct task_struct *profiled;

static struct thread {
	u64 *account;
	/* The time from a worker's wake-up until its first item shows whose that was. */
	u64 undecided;
	bool is_working;
} threads[4096];

static notrace u64 *switch_account(u64 *next)
{
	unsigned long flags;
	u64 *before, now;

	local_irq_save(flags);
	now = sched_clock();
	before = account;
	*before += now - since;
	since = now;
	account = next;
	local_irq_restore(flags);
	return before;
}

static struct thread *thread_of(struct task_struct *task)
{
	return &threads[task->pid % ARRAY_SIZE(threads)];
}

static void on_switch(void *data, bool preempt, struct task_struct *prev, struct task_struct *next,
		      unsigned int state)
{
	struct thread *to = thread_of(next);
	u64 *before;

	if (!(next->flags & PF_WQ_WORKER))
		before = switch_account(&elsewhere);
	else
		before = switch_account(to->is_working ? to->account : &to->undecided);
	if (prev->flags & PF_WQ_WORKER)
		thread_of(prev)->account = before;
}

static bool is_of_target(work_func_t function)
{
	static struct { work_func_t function; bool is_of_target; } known[256];
	static char name[KSYM_SYMBOL_LEN];
	unsigned int i = 0;

	guard(irqsave)();
	while (i < ARRAY_SIZE(known) - 1 && known[i].function && known[i].function != function)
		i++;
	if (known[i].function != function) {
		sprint_symbol_no_offset(name, (unsigned long)function);
		known[i].function = function;
		/* The host polls its CQs from a softirq. */
		known[i].is_of_target = strstr(name, "ib_cq_poll_work") || strstr(name, "[nvmet") ||
					strstr(name, "[rdma_rw_rs]");
	}
	return known[i].is_of_target;
}

static void on_work_start(void *data, struct work_struct *work)
{
	struct thread *thread = thread_of(current);
	u64 *owner;

	switch_account(&elsewhere);
	owner = is_of_target(work->func) ? &in_work : &elsewhere;
	*owner += thread->undecided;
	thread->undecided = 0;
	thread->is_working = true;
	switch_account(owner);
	if (profiles && owner == &in_work && !profiled) {
		profiled = current;
		steps_resume();
	}
}

static void on_work_end(void *data, struct work_struct *work, work_func_t function)
{
	if (profiled == current) {
		profiled = NULL;
		steps_pause();
	}
	thread_of(current)->is_working = false;
}

static void interrupt_with(u64 *owner)
{
	guard(irqsave)();
	interrupted[depth++ % ARRAY_SIZE(interrupted)] = switch_account(owner);
}

static void resume(void)
{
	guard(irqsave)();
	if (depth)
		switch_account(interrupted[--depth % ARRAY_SIZE(interrupted)]);
}

static void on_irq_entry(void *data, int irq, struct irqaction *action)
{
	interrupt_with(str_has_prefix(action->name, "nvme") ? &in_interrupts : &elsewhere);
}

static void on_irq_exit(void *data, int irq, struct irqaction *action, int ret)
{
	resume();
}

static void on_vector_entry(void *data, int vector)
{
	interrupt_with(&elsewhere);
}

static void on_vector_exit(void *data, int vector)
{
	resume();
}

static void on_softirq_entry(void *data, unsigned int number)
{
	interrupt_with(&elsewhere);
}

static void on_softirq_exit(void *data, unsigned int number)
{
	resume();
}

/* Each exit comes first, so that no entry goes without one. */
static struct probe {
	const char *name;
	void *function;
	struct tracepoint *tracepoint;
} probes[] = {
	{ "irq_handler_exit", on_irq_exit },
	{ "irq_handler_entry", on_irq_entry },
	{ "local_timer_exit", on_vector_exit },
	{ "local_timer_entry", on_vector_entry },
	{ "softirq_exit", on_softirq_exit },
	{ "softirq_entry", on_softirq_entry },
	{ "sched_switch", on_switch },
	{ "workqueue_execute_end", on_work_end },
	{ "workqueue_execute_start", on_work_start },
};

static void add_probe(struct tracepoint *tracepoint, void *data)
{
	struct probe *probe = data;

	if (!strcmp(tracepoint->name, probe->name) &&
	    !tracepoint_probe_register(tracepoint, probe->function, NULL))
		probe->tracepoint = tracepoint;
}

/* Runs @call on the account of @owner. */
#define charged_to(owner, call) ({			\
	u64 *before = switch_account(owner);		\
	typeof(call) result = (call);			\
	switch_account(before);				\
	result;						\
})

#define uncounted(call) ({				\
	bool steps = profiled == current && in_task();	\
	if (steps)					\
		steps_pause();				\
	int status = charged_to(&elsewhere, call);	\
	if (steps)					\
		steps_resume();				\
	status;						\
})

static struct ib_device *device;
static typeof(device->ops) verbs;

static int post_send(struct ib_qp *qp, const struct ib_send_wr *wr, const struct ib_send_wr **bad)
{
	return uncounted(verbs.post_send(qp, wr, bad));
}

static int post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr, const struct ib_recv_wr **bad)
{
	return uncounted(verbs.post_recv(qp, wr, bad));
}

static int poll_cq(struct ib_cq *cq, int count, struct ib_wc *wc)
{
	return uncounted(verbs.poll_cq(cq, count, wc));
}

static int req_notify_cq(struct ib_cq *cq, enum ib_cq_notify_flags flags)
{
	return uncounted(verbs.req_notify_cq(cq, flags));
}

/* `Wrapper` of kunit/strict/bus/iommu.rs, which records a mapping and then has it made. */
static struct tap {
	struct pt_iommu_ops ops;
	const struct pt_iommu_ops *original;
} *tap, untouched;

static struct pt_iommu_ops below_tap;
/* Whose mapping the tap is recording. No other context runs until that is done. */
static u64 *mapper;

static int map_above_tap(struct pt_iommu *table, dma_addr_t iova, phys_addr_t physical,
			 dma_addr_t len, unsigned int prot, gfp_t gfp, size_t *mapped)
{
	guard(irqsave)();
	mapper = account;
	return charged_to(&elsewhere, untouched.ops.map_range(table, iova, physical, len, prot,
							      GFP_ATOMIC, mapped));
}

static int map_below_tap(struct pt_iommu *table, dma_addr_t iova, phys_addr_t physical,
			 dma_addr_t len, unsigned int prot, gfp_t gfp, size_t *mapped)
{
	return charged_to(mapper, untouched.original->map_range(table, iova, physical, len, prot,
								gfp, mapped));
}

static size_t unmap_above_tap(struct pt_iommu *table, dma_addr_t iova, dma_addr_t len,
			      struct iommu_iotlb_gather *gather)
{
	guard(irqsave)();
	mapper = account;
	return charged_to(&elsewhere, untouched.ops.unmap_range(table, iova, len, gather));
}

static size_t unmap_below_tap(struct pt_iommu *table, dma_addr_t iova, dma_addr_t len,
			      struct iommu_iotlb_gather *gather)
{
	return charged_to(mapper, untouched.original->unmap_range(table, iova, len, gather));
}

static int meter_show(struct seq_file *file, void *data)
{
	if (profiles) {
		profiles = false;
		return steps_close("function");
	}
	seq_printf(file, "work %llu\ninterrupts %llu\n", in_work, in_interrupts);
	return 0;
}

static ssize_t meter_write(struct file *file, const char __user *text, size_t len, loff_t *offset)
{
	bool wanted = false;
	int ret = profiles ? -EBUSY : kstrtobool_from_user(text, len, &wanted);

	if (!ret && wanted)
		ret = steps_open();
	if (ret)
		return ret;
	in_work = 0;
	in_interrupts = 0;
	profiles = wanted;
	return len;
}
DEFINE_SHOW_STORE_ATTRIBUTE(meter);

/* It has no exit, since the device keeps pointers to its code. */
static int __init meter_init(void)
{
	struct device *dma;

	device = ib_device_get_by_netdev(__dev_get_by_name(&init_net, "strict-net"),
					 RDMA_DRIVER_UNKNOWN);
	dma = device ? device->dma_device : NULL;
	if (num_online_cpus() != 1 || !dma || !device_iommu_mapped(dma) ||
	    iommu_get_domain_for_dev(dma)->type != IOMMU_DOMAIN_DMA_FQ)
		return -ENODEV;
	for (struct probe *probe = probes; probe < probes + ARRAY_SIZE(probes); probe++) {
		for_each_kernel_tracepoint(add_probe, probe);
		WARN(!probe->tracepoint, "no tracepoint %s\n", probe->name);
	}

	verbs = device->ops;
	device->ops.post_send = post_send;
	device->ops.post_recv = post_recv;
	device->ops.poll_cq = poll_cq;
	device->ops.req_notify_cq = req_notify_cq;

	tap = (struct tap *)iommupt_from_domain(iommu_get_domain_for_dev(dma))->ops;
	untouched = *tap;
	below_tap = *tap->original;
	below_tap.map_range = map_below_tap;
	below_tap.unmap_range = unmap_below_tap;
	scoped_guard(irqsave) {
		tap->original = &below_tap;
		tap->ops.map_range = map_above_tap;
		tap->ops.unmap_range = unmap_above_tap;
	}

	debugfs_create_file("rdma_meter", 0600, NULL, NULL, &meter_fops);
	return 0;
}
module_init(meter_init);

MODULE_DESCRIPTION("Times an NVMe-oF target beside its host, for rdma_rw_rs");
MODULE_LICENSE("GPL");
